"""Products with the codes, in integers. A vector is in fixed point, and each of its bytes is a column."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._runtime import cdiv
from ..._runtime.cpu import jit
from ..._runtime.simd import aligned_bytes
from . import byte_products
from .byte_products import multiply_bytes, multiply_few_bytes
from .loops import decode_rows

Array = NDArray[Any]

MAX_WIDTH = 2**18  # Beyond it, a sum could overflow 32 bits.
_COLUMNS, ROWS = 16, 8
assert (_COLUMNS, ROWS) == (byte_products.COLUMNS, byte_products.ROWS)  # Numba's cache would not notice.


@jit
def fixed_point(x: Array, offsets: Array, places: int) -> tuple[Array, Array, Array]:
    """Round each vector to that many signed bytes of its largest value.

    Returns the columns, each one's product with the offsets, and each vector's unit: NaN unless it is finite.
    """
    (count, width), largest = x.shape, 127.0 * 256.0 ** (places - 1)
    columns, wholes = (
        aligned_bytes(x.size * places).view(np.int8).reshape(-1, width),
        np.empty(width, np.int64),
    )
    shifts, units = np.empty(count * places), np.empty((2, count))
    for vector in range(count):
        own, bits = x[vector], np.int64(0)
        for k in range(width):  # Magnitudes have the order of their bits, in which NaN is highest.
            bits = np.maximum(bits, np.float64(own[k]).view(np.int64) & (1 << 63) - 1)
        peak = np.int64(bits).view(np.float64)
        power = 2.0 ** min(max(math.frexp(peak)[1], -1000), 1000)  # keeps the next quotient finite
        gain = largest / (peak / power) if 0 < peak < np.inf else 0.0
        units[0, vector], units[1, vector] = peak / power / largest + (peak - peak), power
        for k in range(width):
            wholes[k] = np.rint(own[k] * (1 / power) * gain) if gain else 0
        for column in range(vector * places, (vector + 1) * places):
            digits, shift = columns[column], 0
            for k in range(width):
                digits[k] = digit = np.int8(wholes[k])
                wholes[k], shift = wholes[k] - digit >> 8, shift + digit * offsets[k]
            shifts[column] = shift
    return columns, shifts, units


@functools.partial(jit, inline="always")
def _join_places(sums: Array, shifts: Array, units: Array, scale: float, places: Any, results: Array) -> None:
    for vector in range(np.uint64(len(results))):
        total, last = 0.0, (vector + np.uint64(1)) * np.uint64(len(places)) - np.uint64(1)
        for place in range(np.uint64(len(places))):
            total = 256 * total + (4.0 * sums[last - place] - shifts[last - place])
        results[vector] = total * units[0, vector] * scale * units[1, vector]


@jit
def multiply(
    codes: Array, words: Array, scales: Array, levels: Any, places: Any, columns: Array, groups: Array,
    shifts: Array, units: Array, y: Array, start: int, stop: int,
) -> None:  # fmt: skip
    """Take these eights of rows. ``groups`` are the columns for ``multiply_bytes``, unless they are few.

    ``levels`` and ``places`` are tuples, to fix their lengths.
    """
    height, end = ROWS * min(max(len(groups), 1), 8), min(ROWS * stop, len(codes))
    packed = aligned_bytes(height * columns.shape[1]).view(np.uint64).reshape(height, -1)
    sums = np.empty((height, _COLUMNS * cdiv(len(columns), _COLUMNS)), np.int32)
    digits, results = packed.view(np.uint8), np.empty((height, len(y)), y.dtype)
    for top in range(ROWS * start, end, height):
        count = min(height, end - top)
        decode_rows(codes[top:], words, packed[:count], levels)
        if len(groups):
            multiply_bytes(digits, count, groups, sums)
        else:
            multiply_few_bytes(digits, columns, sums)
        for row in range(count):
            _join_places(sums[row], shifts, units, scales[top + row], places, results[row])
        for vector in range(np.uint64(len(y))):
            for row in range(np.uint64(count)):
                y[vector, np.uint64(top) + row] = results[row, vector]
