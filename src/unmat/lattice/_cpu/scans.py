"""The loops of a search. Each bounds a row's merit in bytes, and works it out in float64 only if it may count.

``stored`` is a tuple of the codes [rows, bytes], scales, lengths, heights and mask; an array that is missing is
empty. ``lists`` are the queries' heaps [T, k] of merits and of rows. ``levels`` is a tuple of ``bits`` numbers.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._runtime.cpu import jit, jit_with_sums_in_any_order
from .._scoring import METRICS
from . import byte_products
from .byte_products import multiply_bytes
from .loops import decode_bytes, dot, rotate
from .shortlists import merge, offer

Array = NDArray[Any]

# Numba's cache would not notice a change of these in their own files.
_DOT, _SQEUCLIDEAN, _COSINE, _COLUMNS = 0, 1, 2, 16
assert (METRICS, _COLUMNS) == (("dot", "sqeuclidean", "cosine"), byte_products.COLUMNS)

_TILE, _STRIP = 32, 512  # rows that are decoded together, and that are ruled out together


@jit
def prepare(
    queries: Array, centre: Array, metric: int, mixing: tuple[Array, Array], width: int
) -> tuple[Array, Array, Array]:
    """Return the rotated queries of ``_scoring``, their weights, and their squares: NaN if not finite."""
    x, weights, squares = np.zeros((len(queries), width)), np.zeros(len(queries)), np.empty(len(queries))
    for query in range(len(queries)):
        own, given = x[query], queries[query]
        square = dot(given, given) if metric == _COSINE else 0.0
        factor = 1 / np.sqrt(square) if square else 1.0
        weight = 1.0 if metric == _SQEUCLIDEAN else factor * dot(centre, given)
        for k in range(len(given)):
            own[k] = factor * given[k] - (weight * centre[k] if len(centre) else 0.0)
        rotate(x, *mixing, False, query, query + 1)
        if len(centre):
            own[:] = own.reshape(64, width // 64).T.copy().ravel()
            rotate(x, *mixing, False, query, query + 1)
        if np.isfinite(own).all():
            weights[query], squares[query] = weight, dot(own, own)
        else:
            own[:], squares[query] = 0.0, np.nan
    return x, weights, squares


@jit
def _row_terms(stored: Any, metric: int, top: int, count: int, factors: Array, terms: Array) -> None:
    """A row that is not allowed gets NaN for its factor, which no comparison lets through."""
    _, scales, lengths, heights, allowed = stored
    first = np.uint64(top)
    for row in range(np.uint64(count)):
        factors[row], terms[row] = scales[first + row], 0.0
    if len(heights):
        for row in range(np.uint64(count)):
            terms[row] = heights[first + row]
    elif len(lengths) and metric == _SQEUCLIDEAN:
        for row in range(np.uint64(count)):
            terms[row] = -0.5 * lengths[first + row] * lengths[first + row]
    elif len(lengths):
        for row in range(np.uint64(count)):
            factors[row] /= lengths[first + row] if lengths[first + row] else 1.0
    for row in range(np.uint64(count if len(allowed) else 0)):
        factors[row] = factors[row] if allowed[first + row] else np.nan


@jit_with_sums_in_any_order
def _exact_product(x: Array, query: int, digits: Array, row: int, offsets: Array) -> float:
    total = 0.0
    for k in range(np.uint64(len(offsets))):
        total += x[np.uint64(query), k] * np.int32(np.int32(4) * digits[np.uint64(row), k] - offsets[k])
    return total


@jit_with_sums_in_any_order
def _length(digits: Array, row: int, offsets: Array) -> float:
    square = np.float32(0)
    for k in range(np.uint64(len(offsets))):
        whole = np.float32(np.int32(np.int32(4) * digits[np.uint64(row), k] - offsets[k]))
        square += whole * whole
    return float(np.sqrt(square))


@jit
def rounded(x: Array, offsets: Array) -> tuple[Array, Array]:
    """Return the queries as ``multiply_bytes`` takes them, and each one's step, shift and length of its error."""
    groups, width = -(-len(x) // _COLUMNS), x.shape[1]
    columns, terms = np.zeros((groups, width // 4, _COLUMNS, 4), np.int8), np.zeros((3, len(x)))
    largest = min(127, 2**31 // (60 * width))  # so that no sum overflows
    for query in range(len(x)):
        step, shift, square = max(np.abs(x[query]).max() / largest, 1e-300), 0.0, 0.0
        for k in range(width):
            whole = np.rint(x[query, k] / step)
            columns[query // _COLUMNS, k // 4, query % _COLUMNS, k % 4] = whole
            shift, square = shift + whole * offsets[k], square + (x[query, k] / step - whole) ** 2
        terms[0, query], terms[1, query], terms[2, query] = (
            4 * step,
            shift * step,
            1.01 * step * np.sqrt(square),
        )
    return columns, terms


@jit
def scan_by_tiles(
    stored: Any, metric: int, x: Array, weights: Array, book: tuple[Array, Array], levels: Any,
    rounding: tuple[Array, Array], lists: tuple[Array, Array], start: int, stop: int,
) -> None:  # fmt: skip
    """For many queries: decode each row once, and multiply its bytes by theirs."""
    (words, offsets), (columns, of_queries), (merits, found) = book, rounding, lists
    packed, sums = (
        np.zeros((_TILE, x.shape[1] // 8), np.uint64),
        np.empty((_TILE, _COLUMNS * len(columns)), np.int32),
    )
    digits, factors, terms = packed.view(np.uint8), np.empty(_TILE), np.empty(_TILE)
    steps, shifts, errors, floors = of_queries[0], of_queries[1], of_queries[2], merits[:, 0].copy()
    eights = np.zeros(2 * len(columns), np.uint64)
    may_count = eights.view(np.uint8)
    for top in range(start, stop, _TILE):
        count, kept, numbers = min(_TILE, stop - top), 0, np.empty(_TILE, np.int64)
        _row_terms(stored, metric, top, count, factors, terms)
        for row in range(count):
            if not np.isnan(factors[row]):
                decode_bytes(stored[0], top + row, words, packed, kept, levels)
                numbers[kept], kept = row, kept + 1
        multiply_bytes(digits, kept, columns, sums)
        for place in range(np.uint64(kept)):
            factor, term = factors[numbers[place]], terms[numbers[place]]
            reach = abs(factor) * _length(digits, place, offsets)
            for query in range(np.uint64(len(x))):
                estimate = (
                    factor * (steps[query] * sums[place, query] - shifts[query]) + weights[query] * term
                )
                may_count[query] = estimate + reach * errors[query] > floors[query]
            for eight in range(len(eights)):
                for query in range(8 * eight, 8 * eight + 8 * (eights[eight] != 0)):
                    if may_count[query]:
                        merit = (
                            factor * _exact_product(x, query, digits, place, offsets) + weights[query] * term
                        )
                        if merit > floors[query]:
                            offer(merits[query], found[query], merit, top + numbers[place])
                            floors[query] = merits[query, 0]


@jit
def tabulated(x: Array, codewords: Array, remainders: Array) -> tuple[Array, Array]:
    """Return each block's products with the centred ``codewords`` [8, 256] in bytes, [T, blocks × 256].

    Also each query's step, its product with the ``remainders`` [8] of the centre, and its length.
    """
    blocks = x.shape[1] // 8
    tables, terms = np.empty((len(x), blocks * 256), np.int8), np.zeros((len(x), 3))
    products, reach = np.empty(256, np.float32), np.sqrt((codewords * codewords).sum(0).max())
    for query in range(len(x)):
        own, table, peak, most, square = (
            x[query],
            tables[query],
            max(np.abs(x[query]).max(), 1e-300),
            0.0,
            0.0,
        )
        for block in range(blocks):
            of_block = 0.0
            for k in range(8):
                of_block += (own[8 * block + k] / peak) ** 2
                terms[query, 1] += own[8 * block + k] * remainders[k]
            most, square = max(most, of_block), square + of_block
        step = peak * np.sqrt(most) * reach / 127
        terms[query, 0], terms[query, 2] = step, peak * np.sqrt(square)
        for block in range(np.uint64(blocks)):
            products[:] = 0
            for k in range(np.uint64(8)):
                value = np.float32(own[np.uint64(8) * block + k] / step if step else 0.0)
                for code in range(np.uint64(len(products))):
                    products[code] += value * codewords[k, code]
            for code in range(np.uint64(len(products))):
                table[np.uint64(256) * block + code] = np.int32(np.rint(products[code]))
    return tables, terms


@jit
def _add_level(
    codes: Array, level: int, table: Array, top: int, listed: Array, count: int, sums: Array, levels: Any
) -> None:
    """Add that level's lookups to the listed rows' sums, in which the coarser levels count twice as much."""
    bits, eight = np.uint64(len(levels)), np.uint64(8)
    for at in range(np.uint64(count)):
        own, total = np.uint64(listed[at]), 0
        row = np.uint64(top) + own
        for run in range(np.uint64(len(table) // 2048)):
            for k in range(eight):
                block = eight * run + k
                total += table[
                    np.uint64(256) * block + np.uint64(codes[row, bits * block + np.uint64(level)])
                ]
        sums[own] = 2 * sums[own] + total


@jit
def scan_by_tables(
    stored: Any, metric: int, x: Array, weights: Array, book: tuple[Array, Array], levels: Any,
    tabulation: tuple[Array, Array, Array], lists: tuple[Array, Array], start: int, stop: int,
) -> None:  # fmt: skip
    """For a few queries: add up a level at a time from the coarsest, and drop the rows that are too far behind.

    The last array of ``tabulation`` has, for each level, the gain that makes an estimate of the sum so far, and
    the allowance for its error, for each unit of the query's length.
    """
    (words, offsets), (tables, of_queries, stages), (merits, found) = book, tabulation, lists
    packed, factors, terms = np.empty((1, x.shape[1] // 8), np.uint64), np.empty(_STRIP), np.empty(_STRIP)
    digits, sums, listed = packed.view(np.uint8), np.empty(_STRIP, np.int64), np.empty(_STRIP, np.uint32)
    rounding, top = 0.501 * (2 ** len(levels) - 1) * packed.shape[1], start
    while top < stop:
        height = min(_STRIP, stop - top, max(_TILE, top - start))  # The first rows give the rest their floor.
        _row_terms(stored, metric, top, height, factors, terms)
        for query in range(len(x)):
            (step, shift, length), weight, count = of_queries[query], weights[query], 0
            for row in range(np.uint64(height)):
                listed[np.uint64(count)], sums[row] = row, 0
                count += not np.isnan(factors[row])
            for level in range(len(levels) - 1, -1, -1):
                _add_level(stored[0], level, tables[query], top, listed, count, sums, levels)
                if np.isinf(stages[level, 1]):
                    continue
                gain, kept, floor = stages[level, 0] * step, 0, merits[query, 0]
                allowance = stages[level, 1] * length if level else rounding * step
                for at in range(np.uint64(count)):
                    row = listed[np.uint64(kept)] = listed[at]
                    estimate = factors[row] * (gain * sums[row] + shift) + weight * terms[row]
                    kept += estimate + abs(factors[row]) * allowance > floor
                count = kept
            for row in listed[:count]:
                estimate = factors[row] * (step * sums[row] + shift) + weight * terms[row]
                if estimate + abs(factors[row]) * rounding * step > merits[query, 0]:
                    decode_bytes(stored[0], top + row, words, packed, 0, levels)
                    merit = factors[row] * _exact_product(x, query, digits, 0, offsets) + weight * terms[row]
                    offer(merits[query], found[query], merit, top + row)
        top += height


@jit
def finish(
    merits: Array, found: Array, squares: Array, metric: int, ids: Array, scores: Array, result: Array
) -> None:
    """Turn the heaps [parts, T, k] into scores and ids."""
    for query in range(len(scores)):
        merge(merits[:, query], found[:, query])
        for place in range(scores.shape[1]):
            merit, row, square = merits[0, query, place], found[0, query, place], squares[query]
            score = (
                merit if metric == _DOT else max(1 - merit if metric == _COSINE else square - 2 * merit, 0.0)
            )
            scores[query, place] = np.nan if np.isnan(square) and row >= 0 else score
            result[query, place] = ids[row] if len(ids) and row >= 0 else row
