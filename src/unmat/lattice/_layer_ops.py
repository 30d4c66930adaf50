"""The products of a model's layers: with a bias, and with matrices that share their input."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._runtime import (
    aligned,
    default_backend,
    define_op,
    is_unrecorded,
)
from ._backend import Matrix, Product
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
