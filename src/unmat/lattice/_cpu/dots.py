"""Products with the codes, in integers. A vector is in fixed point, and each of its bytes is a column."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._runtime.cpu import jit
from ..._runtime.simd import aligned_bytes
from . import coded_tiles
from .coded_tiles import lay_column, multiply_codes

Array = NDArray[Any]

MAX_WIDTH = 2**18  # Beyond it, a sum could overflow 32 bits.
ROWS = 16
assert ROWS == coded_tiles.ROWS  # Numba's cache would not notice a change there.


@jit
def to_fixed_point(x: Array, offsets: Array, runs: Array, shifts: Array, units: Array) -> None:
    """Round each vector to a few signed bytes of its largest value, and write them as columns in ``runs``.

    ``shifts`` gets each one's product with the offsets, and ``units`` each vector's: NaN unless it is finite.
    """
    (count, width), places = x.shape, len(shifts) // len(x)
    digits, wholes = np.empty(width, np.int8), np.empty(width, np.int64)
    largest = 127.0 * 256.0 ** (places - 1)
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
            shift = 0
            for k in range(width):
                digits[k] = digit = np.int8(wholes[k])
                wholes[k], shift = wholes[k] - digit >> 8, shift + digit * offsets[k]
            shifts[column] = shift
            lay_column(digits, runs, column)


@jit
def multiply(
    codes: Array, scales: Array, levels: Any, places: Any, runs: Array, shifts: Array, units: Array,
    y: Array, start: int, stop: int,
) -> None:  # fmt: skip
    """Take these tiles of rows. The codes fill at least one, and the last overlaps the one before.

    ``levels`` and ``places`` are tuples, to fix their lengths.
    """
    sums = aligned_bytes(4 * ROWS * runs.shape[1]).view(np.int32).reshape(-1, ROWS)
    results = np.empty(ROWS, y.dtype)
    for top in range(ROWS * start, ROWS * stop, ROWS):
        first = min(top, len(codes) - ROWS)
        sums[:] = 0
        multiply_codes(codes, first, runs, sums, levels)
        for vector in range(len(y)):
            unit, power, last = units[0, vector], units[1, vector], np.uint64((vector + 1) * len(places) - 1)
            for row in range(np.uint64(len(results))):
                total = 0.0
                for place in range(np.uint64(len(places))):
                    total = 256 * total + (4.0 * sums[last - place, row] - shifts[last - place])
                results[row] = total * unit * scales[np.uint64(first) + row] * power
            for row in range(top, min(top + ROWS, y.shape[1])):
                y[vector, np.uint64(row)] = results[np.uint64(row - first)]
