"""The products of a model's layers: with a bias, with matrices that share their input, and with experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import aligned, default_backend, define_linear_op, define_op, is_unrecorded, without_autocast
from ._backend import Matrix, backend_for, pairs_by_expert
from ._format import Rotation
from ._ops import multiply, prepared


def _at_once(x: Tensor, matrices: Sequence[Matrix], seed: int, backend: str | None) -> list[Tensor] | None:
    """Return None if the kernels cannot take these as they are."""
    dtype, device, shape, rows, ready = x.dtype, x.device, x.shape, [], []
    for codes, scales, bias in matrices:
        count, _, bits = codes.shape
        if type(codes) is not Tensor:
            return None
        if bias is not None:
            if not (is_unrecorded(bias) and bias.shape == (count,) and bias.device == device):
                return None
            bias = (bias if bias.dtype is dtype else bias.to(dtype)).contiguous()
        rows.append(count)
        ready.append((aligned(codes), scales.contiguous(), bias))
    product = prepared(shape, dtype, device, tuple(rows), bits, seed, True, backend, default_backend())
    return product(x.detach() if x.requires_grad else x, ready, None) if product else None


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


def _fake_experts(x: Tensor, chosen: Tensor, codes: Tensor, scales: Tensor, *options: Any) -> Tensor:
    features, _, transposed, _ = options
    return x.new_empty(*chosen.shape, features if transposed else codes.shape[1])


def _batched_experts(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
    members = [
        [tensor] * info.batch_size if dim is None else tensor.unbind(dim)
        for tensor, dim in zip(arguments[:4], dims, strict=False)
    ]
    with without_autocast(arguments[0].device):
        return torch.stack([multiply_experts(*one, *arguments[4:]) for one in zip(*members, strict=True)]), 0


@define_linear_op(
    "_lattice_multiply_experts(Tensor x, Tensor chosen, Tensor codes, Tensor scales, SymInt features, "
    "SymInt seed, bool transposed, str? backend) -> Tensor",
    _fake_experts,
    _batched_experts,
    copies_options=False,
)
def multiply_experts(x: Tensor, chosen: Tensor, codes: Tensor, scales: Tensor, *options: Any) -> Tensor:
    """Multiply each of x [T, k, features] by its expert in ``chosen`` [T, k], of codes [E, rows, ...].

    A token that is expanded along k is not copied. On a GPU, only the derivative waits for the device.
    """
    features, seed, transposed, backend = options
    (experts, rows, _, bits), x = codes.shape, x.detach() if x.requires_grad else x
    matrix = aligned(codes).flatten(0, 1), scales.contiguous().view(-1), None
    if transposed or not x.numel():
        y, rotation = _fake_experts(x, chosen, codes, scales, *options), Rotation(features, seed, True)
        for own, pairs in pairs_by_expert(chosen, rows):
            y.view(-1, features)[pairs] = backend_for(backend, x.device).multiply_back(
                x.flatten(0, 1)[pairs], matrix[0][own], matrix[1][own].view(torch.float32), rotation
            )
        return y
    repeats = 1 if x.stride(1) else x.shape[1]
    settings = bits, seed, True, backend, default_backend(), experts, repeats
    product = prepared(x.shape, x.dtype, x.device, (rows,), *settings)
    assert product is not None
    return product(x[:, 0] if repeats > 1 else x, [matrix], chosen.long().contiguous())[0]
