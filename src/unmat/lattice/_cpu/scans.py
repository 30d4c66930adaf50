"""What the two scans share. Each bounds a row's merit, and works it out in float64 only if it may count.

``stored`` is a tuple of the codes [rows, bytes], scales, lengths, heights and mask, of which those that are
missing are empty. ``book`` is ``decoding_arrays``, and ``lists`` the queries' heaps of merits and of rows.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._runtime.cpu import jit, jit_with_sums_in_any_order
from .._scoring import METRICS
from .loops import dot, rotate
from .shortlists import merge

Array = NDArray[Any]

# Numba's cache would not notice a change of these in their own file.
_DOT, _SQEUCLIDEAN, _COSINE = range(3)
assert METRICS == ("dot", "sqeuclidean", "cosine")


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
def row_terms(stored: Any, metric: int, top: int, count: int, factors: Array, terms: Array) -> int:
    """Return how many rows are allowed. The others get NaN for a factor, which no comparison lets through."""
    _, scales, lengths, heights, allowed = stored
    first, barred = np.uint64(top), 0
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
        barred += not allowed[first + row]
    return count - barred


@jit_with_sums_in_any_order
def exact_product(x: Array, query: int, digits: Array, row: int, offsets: Array) -> float:
    """Return that of a query with a decoded row's integers."""
    total = 0.0
    for k in range(np.uint64(len(offsets))):
        total += x[np.uint64(query), k] * np.int32(np.int32(4) * digits[np.uint64(row), k] - offsets[k])
    return total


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
