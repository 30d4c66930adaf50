"""Nested-lattice codes' loops, compiled by Numba. They follow the CUDA kernels, and take a range last.

``sides`` is a tuple as long as a block, so that the compiler knows the dimension.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...._runtime.cpu import jit

Array = NDArray[Any]


@jit
def _nearest_in_coset(x: Array, q: float, shift: float, point: Array, sides: Any) -> None:
    total, worst, step, moved = 0.0, -1.0, 0.0, 0
    for k in range(len(sides)):
        aim = x[k] - q * shift
        below = np.floor(aim / q)
        rounded = below + (aim - q * below > q / 2)
        error = aim - q * rounded
        if abs(error) > worst or (abs(error) == worst and step > 0):
            worst, moved, step = abs(error), k, -1.0 if error <= 0 else 1.0
        total += rounded
        point[k] = rounded + shift
    if len(sides) > 1 and total != 2 * np.floor(total / 2):
        point[moved] += step


@jit
def _move_to_nearest(x: Array, q: float, whole: Array, half: Array, sides: Any) -> None:
    """Replace x by Q(x / q)."""
    _nearest_in_coset(x, q, 0.0, whole, sides)
    is_whole = True
    if len(sides) == 8:
        _nearest_in_coset(x, q, 0.5, half, sides)
        lead = 0.0
        for k in range(8):
            to_half, to_whole = x[k] - q * half[k], x[k] - q * whole[k]
            lead += (to_half - to_whole) * (to_half + to_whole)
        is_whole = lead > 0 or (lead == 0 and whole[0] < half[0])
    for k in range(len(sides)):
        x[k] = whole[k] if is_whole else half[k]


@jit
def _largest(x: Array) -> float:
    largest = 0.0
    for value in x:
        largest = max(largest, abs(value)) if value == value else np.inf
    return largest


@jit
def nearest_points(x: Array, points: Array, sides: Any, start: int, stop: int) -> None:
    """Write each block's nearest point, or NaN."""
    point, whole, half = np.empty(len(sides)), np.empty(len(sides)), np.empty(len(sides))
    for block in range(start, stop):
        for k in range(len(sides)):
            point[k] = x[block, k]
        taint = 0 * _largest(point)
        _move_to_nearest(point, 1.0, whole, half, sides)
        for k in range(len(sides)):
            points[block, k] = point[k] + taint


@jit
def _index_of(point: Array, q: int, sides: Any) -> int:
    shift = point[-1] if len(sides) == 8 else 0.0
    index, total = int(2 * shift) % q, 0.0
    for k in range(len(sides) - 1 - (len(sides) == 8), -1, -1):
        total += point[k] - shift
        index = q * index + int(total / 2 if k == 0 and len(sides) > 1 else total) % q
    return index


@jit
def encode(
    x: Array, codes: Array, q: int, units: Any, reach: float, limit: float, sides: Any, start: int, stop: int
) -> None:
    """Write codes over zeros."""
    point, whole, half = np.empty(len(sides)), np.empty(len(sides)), np.empty(len(sides))
    for block in range(start, stop):
        largest, retries = _largest(x[block]), -1
        while largest < limit:
            retries += 1
            unit = math.ldexp(units[retries % 3], retries // 3)
            if largest > reach * unit:
                continue
            for k in range(len(sides)):
                point[k] = x[block, k] / unit
            _move_to_nearest(point, 1.0, whole, half, sides)
            for level in range(codes.shape[1] - 1):
                codes[block, level] = _index_of(point, q, sides)
                _move_to_nearest(point, float(q), whole, half, sides)
            if _largest(point) == 0:
                break
        codes[block, -1] = retries


@jit
def decode(
    codes: Array, codebook: Array, factors: Array, q: int, x: Array, sides: Any, start: int, stop: int
) -> None:
    """Write blocks over zeros."""
    for block in range(start, stop):
        factor, power = factors[min(max(codes[block, -1] + 1, 0), len(factors) - 1)], 1
        for level in range(codes.shape[1] - 1):
            index = codes[block, level]
            if not 0 <= index < len(codebook):
                index, factor = 0, np.nan
            for k in range(len(sides)):
                x[block, k] += power * codebook[index, k]
            power *= q
        for k in range(len(sides)):
            x[block, k] *= factor
