"""The products that pass decoded tiles to cuBLAS."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..._core.batches import any_batch
from ..._runtime import cdiv, product_dtype, without_autocast
from .._format import BLOCK, Rotation
from ..reference import NEAR_OVERFLOW
from .decode_tile import decode
from .rescale import rescale
from .rotate_vectors import rotate

_NEAR_UNDERFLOW = 2.0**-100
_TILE_BYTES = 64 * 2**20
_TILE_MULTIPLE = 256  # of rows or columns, so that cuBLAS's own tiles are full


def _cuts(count: int, bytes_each: int) -> Iterator[slice]:
    """Cut rows or columns in tiles of about equal size."""
    most = max(BLOCK, _TILE_BYTES // bytes_each)
    multiple = _TILE_MULTIPLE if most >= _TILE_MULTIPLE else BLOCK
    tiles = cdiv(count, most - most % multiple)
    size = cdiv(count, tiles * multiple) * multiple
    return (slice(start, start + size) for start in range(0, count, size))


def _working_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.itemsize == 2 else product_dtype(x.dtype, x.device)


def _divisors(lengths: Tensor, terms: int) -> Tensor:
    """Over these, vectors' products with ``terms`` of a matrix's integers are within float16's range."""
    return lengths.mul_(math.sqrt(terms) / 256)


def _times_rows(rotated: Tensor, codes: Tensor, scales: Tensor | None) -> Tensor:
    y = rotated.new_empty((len(rotated), len(codes)))
    for rows in _cuts(len(codes), rotated[0].nbytes):
        some_scales = None if scales is None else scales[rows]
        torch.mm(rotated, decode(codes[rows], some_scales, y.dtype).T, out=y[:, rows])
    return y


@any_batch
def multiply(x: Tensor, codes: Tensor, scales: Tensor, rotation: Rotation, bias: Tensor | None) -> Tensor:
    scales = scales.view(torch.float32)
    if (working := _working_dtype(x)) == torch.float64:
        y = _times_rows(rotate(x.to(working), rotation), codes, scales)
        return (y if bias is None else y.add_(bias)).to(x.dtype)
    with without_autocast(x.device):
        if is_half := x.dtype == torch.float16:
            # The weights, the rotated vectors and the partial sums might each be outside float16's range.
            divisors = _divisors(torch.linalg.vector_norm(x, dim=1, dtype=torch.float32), rotation.width)
        else:
            largest = torch.linalg.vector_norm(x, math.inf, dim=1, dtype=torch.float32)
            divisors = largest / largest.clamp(_NEAR_UNDERFLOW, NEAR_OVERFLOW)  # 1 for any ordinary vector
    y = _times_rows(rotate(x, rotation, divisors=divisors), codes, None if is_half else scales)
    return rescale(y, divisors, scales if is_half else None, bias)


def _times_columns(y: Tensor, codes: Tensor, scales: Tensor | None) -> Tensor:
    rotated = y.new_empty((len(y), BLOCK * codes.shape[1]))
    for columns in _cuts(rotated.shape[1], len(codes) * y.itemsize):
        some_codes = codes[:, columns.start // BLOCK : columns.stop // BLOCK]
        torch.mm(y, decode(some_codes, scales, y.dtype), out=rotated[:, columns])
    return rotated


@any_batch
def multiply_back(y: Tensor, codes: Tensor, scales: Tensor, rotation: Rotation) -> Tensor:
    if y.dtype != torch.float16:
        return rotate(_times_columns(y.to(_working_dtype(y)), codes, scales), rotation, True).to(y.dtype)
    scaled = y * scales
    divisors = _divisors(torch.linalg.vector_norm(scaled, dim=1, dtype=torch.float64), len(codes)).float()
    divisors.clamp_(min=torch.finfo(torch.float32).tiny)
    rotated = _times_columns(scaled.div_(divisors[:, None]).half(), codes, None)
    return rotate(rotated, rotation, True, divisors=divisors.reciprocal_())


def integer_products(a: Tensor, b: Tensor) -> Tensor:
    """Return the float32 products [rows of a, rows of b] of two matrices' integers, which float16 holds."""
    products, row_bytes = a.new_empty((len(a), len(b)), dtype=torch.float32), 2 * BLOCK * a.shape[1]
    for rows in _cuts(len(a), row_bytes):
        left = decode(a[rows], None, torch.float16)
        for columns in _cuts(len(b), row_bytes):
            _exact_product(left, decode(b[columns], None, torch.float16).T, products[rows, columns])
    return products


def _exact_product(left: Tensor, right: Tensor, result: Tensor) -> None:
    torch.mm(left, right, out_dtype=torch.float32, out=result)
