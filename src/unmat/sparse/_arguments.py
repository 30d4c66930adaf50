"""Checks of an accumulator's arguments, and the errors for the batches that it rejects."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._core.checks import check_dense, check_same_device, checked_count
from .._runtime.torch_compat import coo_parts
from ._keys import MAX_CELLS, MAX_DIMENSIONS, count_cells, first_outside
from ._store import MAX, MAX_CAPACITY, MIN, SUM, Counters
from ._values import HELD_AS, Number, extremes

Shape = Sequence[int] | int

_REDUCTIONS = {"sum": SUM, "min": MIN, "max": MAX}
_SMALL_INDICES = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.uint32)


def checked_sizes(name: str, sizes: Shape) -> tuple[int, ...]:
    """Return a shape as a tuple. One integer is a shape of one dimension."""
    if type(sizes) is tuple and all(type(size) is int and 0 <= size <= MAX_CELLS for size in sizes):
        return sizes  # resize may be called for every batch
    if not isinstance(sizes, (Sequence, Integral)) or isinstance(sizes, (str, bytes)):
        raise TypeError(f"{name} must be a sequence of integers; got {type(sizes).__name__}.")
    each = sizes if isinstance(sizes, Sequence) else (sizes,)
    need = "an integer from 0 to 2^63 − 1"
    return tuple(checked_count(f"Each size in {name}", size, need, 0, MAX_CELLS) for size in each)


def checked_shape(shape: Shape, dense_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the sparse dimensions, if keys can number their cells."""
    sizes = checked_sizes("shape", shape)
    if not 1 <= len(sizes) <= MAX_DIMENSIONS:
        raise ValueError(f"shape must have 1 to {MAX_DIMENSIONS} sparse dimensions; got {len(sizes)}.")
    cells = count_cells(sizes + dense_shape)  # PyTorch counts the dense ones too, and could not export more.
    if cells > MAX_CELLS:
        dense = f" with dense_shape {dense_shape}" if dense_shape else ""
        raise ValueError(
            f"shape {sizes}{dense} has 2^{math.log2(cells):.1f} cells, which do not fit a 63-bit key. "
            "It must have fewer than 2^63."
        )
    return sizes


def check_matrix_shape(shape: tuple[int, ...]) -> None:
    """Require a shape that CSR can have."""
    if len(shape) != 2:
        raise ValueError(f"to_csr needs 2 sparse dimensions; the shape is {shape}. Use to_coo.")


def checked_coo(tensor: Tensor) -> tuple[Tensor, Tensor, Shape]:
    """Return a COO tensor's indices, values and sparse dimensions."""
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.sparse_coo:
        got = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"tensor must be a sparse COO tensor; got {got}. Use to_sparse_coo().")
    tensor = tensor.detach()
    return *coo_parts(tensor), tensor.shape[: tensor.sparse_dim()]


def checked_capacity(name: str, entries: int) -> int:
    """Return a number of entries."""
    return checked_count(name, entries, f"an integer from 0 to {MAX_CAPACITY:,}", 0, MAX_CAPACITY)


def check_dtype(name: str, dtype: torch.dtype) -> None:
    """Require a dtype that can be accumulated."""
    if not isinstance(dtype, torch.dtype) or dtype not in HELD_AS:
        raise TypeError(
            f"{name} must be torch.float16, bfloat16, float32, float64, int32 or int64; got {dtype!r}."
        )


def checked_reduction(reduce: str) -> int:
    """Return the kernels' number for it."""
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be 'sum', 'min' or 'max'; got {reduce!r}.")
    return _REDUCTIONS[reduce]


def checked_scalar(name: str, number: Number, dtype: torch.dtype, nan: bool = False) -> Number:
    """Return a Python number of the kind that ``dtype`` holds."""
    if not isinstance(number, (float, int, Real)) or isinstance(number, bool):
        raise TypeError(f"{name} must be a number; got {type(number).__name__}.")
    if number != number and not nan:
        raise ValueError(f"{name} must not be NaN.")
    if dtype.is_floating_point:
        return float(number)
    least, greatest = extremes(dtype)
    if not least <= number <= greatest or number != int(number):
        raise ValueError(f"{name} must be an integer that {dtype} holds; got {number}.")
    return int(number)


def checked_indices(indices: Tensor, dimensions: int, device: torch.device) -> Tensor:
    """Return them as int32 or int64 [D, U]."""
    check_dense("indices", indices)
    if indices.dtype is not torch.int64 and indices.dtype is not torch.int32:
        if indices.dtype not in _SMALL_INDICES:
            raise TypeError(f"indices must hold integers that fit int64; got {indices.dtype}.")
        indices = indices.long()
    check_same_device("indices", indices, "the accumulator", device)
    shape = indices.shape
    if len(shape) == 1 and dimensions == 1:
        return indices.unsqueeze(0)
    if len(shape) != 2 or shape[0] != dimensions:
        hint = " Transpose them." if len(shape) == 2 and shape[1] == dimensions else ""
        raise ValueError(
            f"indices must be [{dimensions}, U], a row per dimension; got shape {tuple(shape)}.{hint}"
        )
    return indices


def checked_values(
    values: Tensor, length: int, dense_shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return them detached, as [U] or [U, width]."""
    check_dense("values", values)
    if values.dtype is not dtype and HELD_AS.get(values.dtype) is not dtype:
        raise TypeError(f"values must have the accumulator's dtype, {dtype}; got {values.dtype}.")
    check_same_device("values", values, "the accumulator", device)
    if values.shape != (length, *dense_shape):
        raise ValueError(
            f"values must have shape {(length, *dense_shape)}, an entry for each of the {length} indices; "
            f"got {tuple(values.shape)}."
        )
    if values.requires_grad:
        values = values.detach()
    if not is_compiling() and values.is_neg():  # Kernels would not see a lazy sign.
        values = values.resolve_neg()
    return values.flatten(1) if len(dense_shape) > 1 else values


def bad_index_error(indices: Tensor, shape: tuple[int, ...], outcome: str = "") -> ValueError:
    """Name the first index that is outside the shape."""
    outside = first_outside(indices, shape)
    assert outside is not None
    return ValueError(
        f"indices[{outside.dimension}, {outside.update}] is {outside.value}, which is out of range: "
        f"dimension {outside.dimension} of shape {shape} has size {shape[outside.dimension]}.{outcome}"
    )


def rejection_error(counters: Counters) -> ValueError:
    """Describe the unchecked batches that were rejected."""
    reasons = []
    if counters.bad_batches:
        reasons.append(
            f"{counters.bad_batches} for indices out of range "
            f"(the first was {counters.bad_index} in dimension {counters.bad_dimension})"
        )
    if counters.full_batches:
        reasons.append(f"{counters.full_batches} for having no room within the capacity (call reserve first)")
    return ValueError(
        f"add(check=False) rejected batches since the last read: {', and '.join(reasons)}. "
        "No part of them was applied, and every other batch was. Read again to get the contents."
    )
