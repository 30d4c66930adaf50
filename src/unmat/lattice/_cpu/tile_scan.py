"""The scan for many queries: it decodes each row once, and multiplies its bytes by theirs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._runtime.cpu import jit, jit_with_sums_in_any_order
from . import byte_products
from .byte_products import multiply_bytes
from .loops import decode_rows
from .scans import exact_product, row_terms
from .shortlists import offer

Array = NDArray[Any]

_COLUMNS, _TILE = 16, 32
assert _COLUMNS == byte_products.COLUMNS  # Numba's cache would not notice a change there.


@jit_with_sums_in_any_order
def _length(digits: Array, row: int, offsets: Array) -> float:
    square = np.float32(0)
    for k in range(np.uint64(len(offsets))):
        whole = np.float32(np.int32(np.int32(4) * digits[np.uint64(row), k] - offsets[k]))
        square += whole * whole
    return float(np.sqrt(square))


@jit
def rounded(x: Array, offsets: Array) -> tuple[Array, Array]:
    """Return the queries as columns of bytes, and each one's step, shift and length of its error."""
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
def scan(
    stored: Any, metric: int, x: Array, weights: Array, book: tuple[Array, Array], levels: Any,
    rounding: tuple[Array, Array], lists: tuple[Array, Array], start: int, stop: int,
) -> None:  # fmt: skip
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
        row_terms(stored, metric, top, count, factors, terms)
        for row in range(count):
            numbers[kept] = row
            kept += not np.isnan(factors[row])
        together = count if kept == count else 1
        for place in range(0, kept, together):
            decode_rows(stored[0][top + numbers[place] :], words, packed[place : place + together], levels)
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
                            factor * exact_product(x, query, digits, place, offsets) + weights[query] * term
                        )
                        if merit > floors[query]:
                            offer(merits[query], found[query], merit, top + numbers[place])
                            floors[query] = merits[query, 0]
