"""The Walsh–Hadamard butterflies, compiled by Numba."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._runtime.cpu import jit

Array = NDArray[Any]

_CACHED = 4096  # values that stay in the first-level cache through all their levels


@jit
def _three_levels(values: Array) -> None:
    """Transform each run of 8 values, whose partners are too close for the wide loops."""
    for run in range(len(values) // 8):
        at = 8 * run
        a, b = values[at] + values[at + 1], values[at] - values[at + 1]
        c, d = values[at + 2] + values[at + 3], values[at + 2] - values[at + 3]
        e, f = values[at + 4] + values[at + 5], values[at + 4] - values[at + 5]
        g, h = values[at + 6] + values[at + 7], values[at + 6] - values[at + 7]
        a, b, c, d, e, f, g, h = a + c, b + d, a - c, b - d, e + g, f + h, e - g, f - h
        values[at], values[at + 1], values[at + 2], values[at + 3] = a + e, b + f, c + g, d + h
        values[at + 4], values[at + 5], values[at + 6], values[at + 7] = a - e, b - f, c - g, d - h


@jit
def _levels_from(values: Array, distance: int) -> None:
    """Combine partners ``distance`` apart, then twice as far, and so on: two levels to a pass."""
    # Unsigned indices spare Numba's test for negative ones, which stops the loops being vectorised.
    step, length = np.uint64(distance), np.uint64(len(values))
    while np.uint64(4) * step <= length:
        for start in range(np.uint64(0), length, np.uint64(4) * step):
            for index in range(step):
                i = np.uint64(start) + np.uint64(index)
                j, k, m = i + step, i + step + step, i + step + step + step
                a, b = values[i] + values[j], values[i] - values[j]
                c, d = values[k] + values[m], values[k] - values[m]
                values[i], values[j], values[k], values[m] = a + c, b + d, a - c, b - d
        step *= np.uint64(4)
    if step < length:
        for index in range(step):
            i, j = np.uint64(index), np.uint64(index) + step
            values[i], values[j] = values[i] + values[j], values[i] - values[j]


@jit
def butterflies(values: Array) -> None:
    """Multiply a vector, in place, by Sylvester's matrix of ±1."""
    if len(values) < 8:
        _levels_from(values, 1)
        return
    for start in range(0, len(values), _CACHED):
        part = values[start : start + _CACHED]
        _three_levels(part)
        _levels_from(part, 8)
    _levels_from(values, _CACHED)


@jit
def transform_rows(source: Array, result: Array, start: int, stop: int) -> None:
    """Write the orthonormal transform of these rows of ``source``, which may be ``result`` itself."""
    scale = result.dtype.type(1 / np.sqrt(result.shape[1]))
    for row in range(start, stop):
        for column in range(result.shape[1]):
            result[row, column] = source[row, column] * scale
        butterflies(result[row])
