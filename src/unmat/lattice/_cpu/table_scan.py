"""The scan for a few queries: it looks each row's codes up in their tables.

Without ``byte_lookups``, or where few rows are allowed, it takes a level at a time from the coarsest, and
drops the rows that fall too far behind.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._runtime.cpu import jit
from ..._runtime.simd import aligned_bytes
from .._format import centre, codewords
from . import byte_lookups
from .byte_lookups import look_up_tile
from .loops import decode_blocks
from .scans import exact_product, row_terms
from .shortlists import offer

Array = NDArray[Any]

# For Gaussian rows, the sum of the levels from one of them up is about a share of the integers, plus noise.
# By the number of levels, and then from the second finest on: the share, and the noise's deviation.
PARTIAL_SUMS: dict[int, list[tuple[float, float]]] = {
    1: [],
    2: [(0.845, 4.05)],
    3: [(0.963, 4.22), (0.838, 9.14)],
    4: [(0.99, 4.24), (0.96, 9.46), (0.859, 18.83)],
}
# The coarsest level loses a row that only just belongs once in 700 times. Later, caution costs little.
_FIRST_DEVIATIONS, _LATER_DEVIATIONS = 3.0, 4.5
_TILE, _STRIP = 16, 256
assert _TILE == byte_lookups.ROWS  # Numba's cache would not notice a change there.


@functools.cache
def _constants(bits: int, prunes: bool) -> tuple[Array, Array, Array]:
    """Return the centred codewords [8, 256], what they leave of the centre, and the stages of ``scan``."""
    words, stages = codewords().numpy(), [(1.0, 0.0)]
    for level, (share, noise) in enumerate(PARTIAL_SUMS[bits], 1):
        deviations = _FIRST_DEVIATIONS if level == bits - 1 else _LATER_DEVIATIONS
        stages.append((2**level / share, deviations * noise / share if prunes else np.inf))
    centred = (words - words.mean(0)).T.astype(np.float32, order="C")
    return centred, (2**bits - 1) * words.mean(0) - centre(bits), np.array(stages)


@jit
def _tabulate(x: Array, words: Array, remainders: Array, table: Array) -> tuple[float, float, float]:
    """Return the table's step, the query's product with the remainders, and its length."""
    peak, most, square, shift = max(np.abs(x).max(), 1e-300), 0.0, 0.0, 0.0
    for block in range(len(x) // 8):
        of_block = 0.0
        for k in range(8):
            of_block += (x[8 * block + k] / peak) ** 2
            shift += x[8 * block + k] * remainders[k]
        most, square = max(most, of_block), square + of_block
    step = peak * np.sqrt(most * (words * words).sum(0).max()) / 127
    values = (x / (step if step else 1.0)).astype(np.float32)
    for block in range(len(x) // 8):
        (a, b, c, d, e, f, g, h), own = values[8 * block : 8 * block + 8], table[256 * block :]
        for code in range(np.uint64(words.shape[1])):
            low = a * words[0, code] + b * words[1, code] + c * words[2, code] + d * words[3, code]
            high = e * words[4, code] + f * words[5, code] + g * words[6, code] + h * words[7, code]
            own[code] = np.int32(np.rint(low + high))
    return step, shift, peak * np.sqrt(square)


def tabulated(x: Array, bits: int, prunes: bool) -> tuple[Array, Array, Array]:
    """Return each block's products with the codewords in bytes, each query's terms, and the stages.

    A stage has the gain that makes an estimate of the sum so far, and the allowance for its error.
    """
    words, remainders, stages = _constants(bits, prunes)
    tables = aligned_bytes(32 * x.size).view(np.int8).reshape(len(x), -1)
    terms = [_tabulate(own, words, remainders, table) for own, table in zip(x, tables, strict=True)]
    return tables, np.array(terms), stages


@jit
def _add_level(
    codes: Array, top: int, level: int, table: Array, listed: Array, sums: Array, levels: Any
) -> None:
    """Add its lookups to the listed rows' sums, in which each coarser level counts twice as much."""
    bits, eight, first = np.uint64(len(levels)), np.uint64(8), np.uint64(level)
    for place in range(0, len(listed), 2):  # Two rows share the loop's cost. An odd one pairs with itself.
        one, other = listed[np.uint64(place)], listed[np.uint64(min(place + 1, len(listed) - 1))]
        of_one, of_other = 2 * sums[one], 2 * sums[other]
        for run in range(np.uint64(len(table) // 2048)):
            for k in range(eight):
                entries, column = np.uint64(256) * (eight * run + k), bits * (eight * run + k) + first
                of_one += table[entries + np.uint64(codes[np.uint64(top) + one, column])]
                of_other += table[entries + np.uint64(codes[np.uint64(top) + other, column])]
        sums[one], sums[other] = of_one, of_other


@functools.partial(jit, inline="always")
def _may_count(of_rows: Any, row: int, of_query: tuple[float, ...], total: int) -> bool:
    (factors, terms), (gain, shift, weight, allowance, floor) = of_rows, of_query
    estimate = factors[row] * (gain * total + shift) + weight * terms[row]
    return bool(estimate + abs(factors[row]) * allowance > floor)


@jit
def _list_contenders(
    of_rows: Any, of_query: tuple[float, ...], sums: Array, flags: Array, listed: Array
) -> int:
    for row in range(np.uint64(len(sums))):
        flags[row] = _may_count(of_rows, row, of_query, sums[row])
    count, eights = 0, flags.view(np.uint64)
    for eight in range(len(sums) // 8):
        for row in range(8 * eight, 8 * eight + 8 * (eights[eight] != 0)):
            listed[count] = row
            count += flags[row]
    return count


@jit
def _drop_laggards(of_rows: Any, of_query: tuple[float, ...], sums: Array, listed: Array) -> int:
    kept = 0
    for row in listed:
        listed[np.uint64(kept)] = row
        kept += _may_count(of_rows, row, of_query, sums[row])
    return kept


@jit
def scan(
    stored: Any, metric: int, x: Array, weights: Array, book: tuple[Array, Array], levels: Any,
    tabulation: tuple[Array, Array, Array, bool], lists: tuple[Array, Array], start: int, stop: int,
) -> None:  # fmt: skip
    (words, offsets), (tables, of_queries, stages, by_permutes), (merits, found) = book, tabulation, lists
    packed, factors, terms = np.empty((1, x.shape[1] // 8), np.uint64), np.empty(_STRIP), np.empty(_STRIP)
    sums, flags, listed = np.empty(_STRIP, np.int32), np.zeros(_STRIP, np.uint8), np.empty(_STRIP, np.uint64)
    digits, blocks, codes, of_rows = packed.view(np.uint8), packed[0], stored[0], (factors, terms)
    rounding, top = 0.501 * (2 ** len(levels) - 1) * packed.shape[1], start
    while top < stop:
        height = min(_STRIP, stop - top, max(2 * _TILE, top - start))  # The first rows set the floor.
        allowed = row_terms(stored, metric, top, height, factors, terms)
        for query in range(len(x)):
            (step, shift, length), weight, table = of_queries[query], weights[query], tables[query]
            of_whole = step, shift, weight, rounding * step
            if by_permutes and height % _TILE == 0 and 8 * allowed > height:
                for first in range(0, height, _TILE):
                    look_up_tile(codes, top + first, table, sums, first, levels)
                count = _list_contenders(of_rows, (*of_whole, merits[query, 0]), sums[:height], flags, listed)
            else:
                for row in range(np.uint64(height)):
                    listed[row], sums[row] = row, 0
                count = height
                if allowed < height:  # Only a factor of NaN fails this.
                    count = _drop_laggards(of_rows, (0.0, 0.0, 0.0, 0.0, -1.0), sums, listed[:height])
                for level in range(len(levels) - 1, -1, -1):
                    _add_level(codes, top, level, table, listed[:count], sums, levels)
                    if level and stages[level, 1] < np.inf:
                        stage = stages[level, 0] * step, shift, weight, stages[level, 1] * length
                        count = _drop_laggards(of_rows, (*stage, merits[query, 0]), sums, listed[:count])
            for row in listed[:count]:
                if _may_count(of_rows, row, (*of_whole, merits[query, 0]), sums[row]):
                    decode_blocks(codes[top + np.int64(row)], words, blocks, levels)
                    merit = factors[row] * exact_product(x, query, digits, 0, offsets) + weight * terms[row]
                    offer(merits[query], found[query], merit, top + np.int64(row))
        top += height
