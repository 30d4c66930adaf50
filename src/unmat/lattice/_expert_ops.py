"""The steps of a layer of experts: products with a stack of them, the gate, and the weighted sum."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime import (
    aligned,
    default_backend,
    define_linear_op,
    is_unrecorded,
)
from ._backend import Product, backend_for, pairs_by_expert
from ._format import Rotation
from ._ops import prepared


def _product_of_experts(
    x: Tensor, chosen: Tensor, codes: Tensor, seed: int, experts: int, repeats: int, backend: str | None
) -> Product | None:
    (stacked, _, bits), shape = codes.shape, torch.Size((chosen.numel(), x.shape[1]))
    settings = bits, seed, True, backend, default_backend(), experts, repeats
    return prepared(shape, x.dtype, x.device, (stacked // experts,), *settings)


def fixed_experts(
    x: Tensor, chosen: Tensor, codes: Tensor, scales: Tensor, *options: Any
) -> Callable[[Tensor, Tensor], list[Tensor]] | None:
    """Do for ``multiply_experts`` what ``fixed_linears`` does. ``chosen`` must be contiguous int64."""
    product: Any = _product_of_experts(x, chosen, codes, *options)
    is_ready = hasattr(product, "fixed") and aligned(codes) is codes and scales.is_contiguous()
    return product.fixed([(codes, scales, None)]) if is_ready else None


def _fake_experts(x: Tensor, chosen: Tensor, codes: Tensor, scales: Tensor, *options: Any) -> Tensor:
    features, _, experts, repeats, transposed, _ = options
    if transposed:
        return x.new_empty(chosen.numel() // repeats, features)
    return x.new_empty(chosen.numel(), codes.shape[0] // experts)


@define_linear_op(
    "_lattice_multiply_experts(Tensor x, Tensor chosen, Tensor codes, Tensor scales, SymInt features, "
    "SymInt seed, SymInt experts, SymInt repeats, bool transposed, str? backend) -> Tensor",
    _fake_experts,
    takes_any_batch=False,
    copies_options=False,
)
def multiply_experts(x: Tensor, chosen: Tensor, codes: Tensor, scales: Tensor, *options: Any) -> Tensor:
    """Multiply each row of x by each of its ``repeats`` experts in ``chosen``, whose codes are stacked rows.

    On a GPU, only the derivative waits for the device.
    """
    features, seed, experts, repeats, transposed, backend = options
    x, codes, scales = x.detach() if x.requires_grad else x, aligned(codes), scales.contiguous()
    rows = codes.shape[0] // experts
    if transposed:
        each, rotation = x.new_empty(chosen.numel(), features), Rotation(features, seed, True)
        for own, pairs in pairs_by_expert(chosen, rows):
            multiply_back = backend_for(backend, x.device).multiply_back
            each[pairs] = multiply_back(x[pairs], codes[own], scales[own].view(torch.float32), rotation)
        return each.view(-1, repeats, features).sum(1, dtype=each.dtype)
    product = _product_of_experts(x, chosen, codes, seed, experts, repeats, backend)
    if product is None:
        return x.new_empty(chosen.numel(), rows)
    return product(x, [(codes, scales, None)], chosen.long().contiguous())[0]


def swiglu(both: Tensor, backend: str | None) -> Tensor:
    """Return silu(gate) × up, for ``both`` [rows, 2 × width]."""
    bind = is_unrecorded(both) and getattr(backend_for(backend, device := both.device), "bind_swiglu", None)
    if bind and (gated := bind(both.shape, both.dtype, device)):
        return gated(both.contiguous())
    gate, up = both.chunk(2, 1)
    return torch.nn.functional.silu(gate) * up


def combine_experts(outputs: Tensor, weights: Tensor, backend: str | None) -> Tensor:
    """Add up each token's ``outputs`` [tokens × top_k, width] under its ``weights`` [tokens, top_k]."""
    device, width = outputs.device, outputs.shape[1]
    bind = is_unrecorded(outputs, weights) and getattr(backend_for(backend, device), "bind_combination", None)
    if bind and (combine := bind(weights.shape, width, outputs.dtype, weights.dtype, device)):
        return combine(outputs.contiguous(), weights.contiguous())
    return (outputs.view(*weights.shape, width) * weights.unsqueeze(2)).sum(1)
