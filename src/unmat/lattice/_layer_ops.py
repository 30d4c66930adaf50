"""The products of a model's layers: with a bias, with matrices that share their input, and with experts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import (
    aligned,
    default_backend,
    define_linear_op,
    define_op,
    is_unrecorded,
    without_autocast,
)
from ._backend import Matrix, Product, backend_for, pairs_by_expert
from ._format import Rotation
from ._ops import multiply, prepared


def _ready(
    x: Tensor, matrices: Sequence[Matrix], seed: int, backend: str | None
) -> tuple[Product | None, list[Matrix]]:
    """Return the product, unless the kernels cannot take these, and the matrices as they want them."""
    dtype, device, rows, ready = x.dtype, x.device, [], []
    for codes, scales, bias in matrices:
        count, _, bits = codes.shape
        if type(codes) is not Tensor:
            return None, []
        if bias is not None:
            if not (is_unrecorded(bias) and bias.shape == (count,) and bias.device == device):
                return None, []
            bias = (bias if bias.dtype is dtype else bias.to(dtype)).contiguous()
        rows.append(count)
        ready.append((aligned(codes), scales.contiguous(), bias))
    return prepared(x.shape, dtype, device, tuple(rows), bits, seed, True, backend, default_backend()), ready


def _at_once(x: Tensor, matrices: Sequence[Matrix], seed: int, backend: str | None) -> list[Tensor] | None:
    product, ready = _ready(x, matrices, seed, backend)
    return product(x.detach() if x.requires_grad else x, ready, None) if product else None


def fixed_linears(
    x: Tensor, matrices: Sequence[Matrix], seed: int, backend: str | None
) -> Callable[[Tensor], list[Tensor]] | None:
    """Return a quicker ``coded_linears`` for any unrecorded, contiguous input like x, if there is one.

    It keeps only the matrices' addresses, so the caller must see that those still hold.
    """
    product, ready = _ready(x, matrices, seed, backend)
    are_same = all(
        own is given for pair in zip(ready, matrices, strict=False) for own, given in zip(*pair, strict=True)
    )
    return product.fixed(ready) if hasattr(product, "fixed") and are_same else None  # type: ignore[union-attr]


@define_op(
    "_lattice_multiply_each(Tensor x, Tensor[] codes, Tensor[] scales, SymInt seed, str? backend) "
    "-> Tensor[]",
    lambda x, codes, *_: [x.new_empty(*x.shape[:-1], own.shape[0]) for own in codes],
)
def _multiply_each(x: Tensor, codes: list[Tensor], scales: list[Tensor], *options: Any) -> list[Tensor]:
    found = _at_once(x, [(*pair, None) for pair in zip(codes, scales, strict=True)], *options)
    return found or [x.new_zeros(*x.shape[:-1], len(own)) for own in codes]


def coded_linears(x: Tensor, matrices: Sequence[Matrix], seed: int, backend: str | None) -> list[Tensor]:
    """Return x Wᵀ + bias for each of up to three matrices, which have one rate and are on x's device.

    Several have no derivative. Where nothing records the call, one launch does it all.
    """
    if is_unrecorded(x) and (found := _at_once(x, matrices, seed, backend)):
        return found
    codes, scales, biases = map(list, zip(*matrices, strict=True))
    if len(matrices) > 1:
        found = _multiply_each(x, codes, scales, seed, backend)
    else:
        found = [multiply(x, codes[0], scales[0], x.shape[-1], seed, True, False, backend)]
    return [y if bias is None else y + bias.to(y.dtype) for y, bias in zip(found, biases, strict=True)]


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


def _batched_experts(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
    members = [
        [tensor] * info.batch_size if dim is None else tensor.unbind(dim)
        for tensor, dim in zip(arguments[:4], dims, strict=False)
    ]
    with without_autocast(arguments[0].device):
        return torch.stack([multiply_experts(*one, *arguments[4:]) for one in zip(*members, strict=True)]), 0


@define_linear_op(
    "_lattice_multiply_experts(Tensor x, Tensor chosen, Tensor codes, Tensor scales, SymInt features, "
    "SymInt seed, SymInt experts, SymInt repeats, bool transposed, str? backend) -> Tensor",
    _fake_experts,
    _batched_experts,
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


def combine_experts(outputs: Tensor, weights: Tensor, backend: str | None) -> Tensor:
    """Add up each token's ``outputs`` [tokens × top_k, width] under its ``weights`` [tokens, top_k]."""
    device, width = outputs.device, outputs.shape[1]
    bind = is_unrecorded(outputs, weights) and getattr(backend_for(backend, device), "bind_combination", None)
    if bind and (combine := bind(weights.shape, width, outputs.dtype, weights.dtype, device)):
        return combine(outputs.contiguous(), weights.contiguous())
    return (outputs.view(*weights.shape, width) * weights.unsqueeze(2)).sum(1)
