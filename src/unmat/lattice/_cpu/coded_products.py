"""The products of two coded matrices on a CPU. Their integers' sums are exact."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..._runtime import slices
from ..._runtime.cpu import jit, run_in_threads
from .. import reference
from .byte_products import in_groups, multiply_bytes
from .loops import decode_rows, dot
from .tables import decoding_arrays

Array = NDArray[Any]

_TILE, _MOST_COLUMNS = 64, 256
_MAX_BLOCKS = 2**16  # Beyond it, a sum could overflow 32 bits.


@jit
def _multiply(
    left: tuple[Array, Array, Array], codes: Array, scales: Array, words: Array, offsets: Array, levels: Any,
    products: Array, start: int, stop: int,
) -> None:  # fmt: skip
    """``left`` has the other matrix's bytes as columns, its integers' products with these rows' offsets,
    and its scales. ``offsets`` are the other matrix's.
    """
    columns, shifts, column_scales = left
    packed, row_shifts = np.zeros((_TILE, len(offsets) // 8), np.uint64), np.empty(_TILE)
    digits, sums = packed.view(np.uint8), np.empty((_TILE, columns.shape[0] * columns.shape[2]), np.int32)
    for top in range(start, stop, _TILE):
        count = min(_TILE, stop - top)
        decode_rows(codes[top:], words, packed[:count], levels)
        for row in range(count):
            row_shifts[row] = 4 * dot(digits[row], offsets)
        multiply_bytes(digits, count, columns, sums)
        for column in range(np.uint64(len(products))):
            for row in range(np.uint64(count)):
                whole, place = (
                    16.0 * sums[row, column] - row_shifts[row] - shifts[column],
                    np.uint64(top) + row,
                )
                products[column, place] = np.float32(whole) * column_scales[column] * scales[place]


def _as_columns(codes: Tensor, row_offsets: Array) -> tuple[Array, Array]:
    count, blocks, bits = codes.shape
    words, offsets = decoding_arrays(bits, blocks)
    packed = np.empty((count, blocks), np.uint64)
    decode_rows(codes.flatten(1).numpy(), words, packed, (0,) * bits)
    columns = in_groups(packed.view(np.int8))
    return columns, (4.0 * packed.view(np.uint8) - offsets) @ row_offsets.astype(np.float64)


def coded_products(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Tensor:
    rows, blocks, bits = b.shape
    if blocks > _MAX_BLOCKS:
        return reference.coded_products(a, a_scales, b, b_scales)
    products, (words, row_offsets) = a_scales.new_empty(len(a), rows), decoding_arrays(bits, blocks)
    offsets = decoding_arrays(a.shape[2], blocks)[1].astype(np.float64)
    right = b.flatten(1).numpy(), b_scales.numpy(), words, offsets, (0,) * bits
    for own in slices(len(a), _MOST_COLUMNS):
        left = *_as_columns(a[own], row_offsets), a_scales[own].numpy()
        task = functools.partial(_multiply, left, *right, products[own].numpy())
        run_in_threads(task, rows, blocks * (1 + len(left[0])) // 2)
    return products
