"""``route``: mixture-of-experts routing in which no expert exceeds its capacity."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import check_matrices, checked_count, checked_mask, checked_number
from .._runtime import Backend, check_backend, define_op
from ._backend import backend_for

MAX_EXPERTS = 1 << 14  # A block counts their loads in shared memory.
MAX_CHOICES = 1 << 26  # tokens × top_k, twice which a team can count


class Routing(NamedTuple):
    """Where each token goes."""

    experts: Tensor
    """int64 [..., tokens, top_k], best first."""
    weights: Tensor
    """[..., tokens, top_k]: the share of each in the token's output."""


def route(
    logits: Tensor,
    *,
    top_k: int = 1,
    capacity_factor: float | None = 1.0,
    mask: Tensor | None = None,
    normalize: bool = False,
    backend: Backend | None = None,
) -> Routing:
    """Send each token to ``top_k`` distinct experts, with a high total logit and no expert overloaded.

    No token is dropped, and no expert gets more than ⌈capacity_factor × tokens × top_k / experts⌉.
    Where plain top-k keeps to that, it is the result. A call on a GPU never waits for it.

    A token's experts depend on the other tokens, later ones included, so balancing is **not causal**.
    For decoding, pass ``capacity_factor=None``.

    Args:
        logits: [..., tokens, experts]. Each leading index is balanced by itself, in float32. A token
            goes to an expert with a NaN or -inf logit only to make room.
        top_k: From 1 to the number of experts.
        capacity_factor: At least 1, or None for plain top-k.
        mask: [..., tokens], True for a real token. The others are not counted, and get expert -1
            and weight 0.
        normalize: Scale each token's weights, the softmax of its logits, to sum to 1.
        backend: ``"auto"``, ``"kernel"`` or ``"reference"``; by default ``UNMAT_BACKEND``, or auto.

    Example:
        >>> route(torch.tensor([[3.0, 0.0], [1.0, 0.5]])).experts.tolist()
        [[0], [1]]
    """
    check_matrices("logits", logits, "[..., tokens, experts]")
    *batch_shape, tokens, count = logits.shape
    top_k = checked_count("top_k", top_k, f"an integer from 1 to the number of experts, {count}", 1, count)
    check_backend(backend)
    if not logits.is_floating_point():
        logits = logits.float()
    if mask is not None:
        mask = checked_mask("mask", mask, logits.shape[:-1], "logits", logits.device)
        logits = torch.where(mask[..., None], logits, 0)

    if capacity_factor is None:
        experts = logits.detach().nan_to_num(-math.inf).topk(top_k).indices
    else:
        need = "a finite number, 1 or more, or None"
        capacity_factor = checked_number("capacity_factor", capacity_factor, need, at_least=1)
        if count > MAX_EXPERTS or tokens * top_k > MAX_CHOICES:
            raise ValueError(
                f"logits can have at most {MAX_EXPERTS:,} experts, and tokens × top_k at most "
                f"{MAX_CHOICES:,}; got {count:,} and {tokens * top_k:,}."
            )
        batch = math.prod(batch_shape)
        flat_mask = None if mask is None else mask.reshape(batch, tokens)
        flat = logits.detach().reshape(batch, tokens, count)
        experts = route_op(flat, flat_mask, top_k, capacity_factor, backend).view(*batch_shape, tokens, top_k)

    picks = experts if mask is None else experts.clamp(min=0)
    wide = torch.promote_types(logits.dtype, torch.float32)
    if normalize:  # The clamp gives equal weights to a token whose experts all have -inf.
        weights = logits.gather(-1, picks).clamp(min=torch.finfo(logits.dtype).min).softmax(-1, dtype=wide)
    else:
        weights = logits.softmax(-1, dtype=wide).gather(-1, picks)
    if mask is not None:
        experts, weights = torch.where(mask[..., None], experts, -1), torch.where(mask[..., None], weights, 0)
    return Routing(experts, weights.to(logits.dtype))


def _fake_route(logits: Tensor, mask: Tensor | None, top_k: int, *_: object) -> Tensor:
    return logits.new_empty(*logits.shape[:2], top_k, dtype=torch.int64)


@define_op(
    "_transport_route(Tensor logits, Tensor? mask, int top_k, float capacity_factor, str? backend) -> Tensor",
    _fake_route,
)
def route_op(
    logits: Tensor, mask: Tensor | None, top_k: int, capacity_factor: float, backend: str | None
) -> Tensor:
    route = backend_for(backend, logits.device).route
    return route(logits, mask, top_k, capacity_factor) if logits.numel() else _fake_route(logits, mask, top_k)
