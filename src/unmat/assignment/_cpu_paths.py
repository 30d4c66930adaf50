"""Shortest augmenting paths for the CPU: ``reference.py``'s method, in loops that vectorise."""

import numpy as np

from .._core.cpu import Array
from .._runtime.cpu import jit
from ._result import Status

_OPTIMAL, _INFEASIBLE, _INVALID = int(Status.OPTIMAL), int(Status.INFEASIBLE), int(Status.INVALID)

# A distance is never negative, so its bits order as it does, and the sign bit can be shifted out.
# The low bit then sends ties to a vacant column, which ends the search.
_UNREACHED = np.uint64(0x7FF0 << 49)
_ONE = np.uint64(1)


@jit
def _relax(
    row: Array, prices: Array, level: float, reached: float, i: int, owned: Array, keys: Array, via: Array
) -> np.uint64:
    """Extend the search through row i, and return the least key. A scanned column has price +inf."""
    least = _UNREACHED
    for j in range(len(row)):
        slack = row[j] + prices[j] - level
        through = reached + slack if slack > 0 else reached
        key = np.float64(through).view(np.uint64) << _ONE | owned[j]
        known, known_via = keys[j], via[j]
        via[j] = i if key < known else known_via
        keys[j] = key = min(key, known)
        least = min(least, key)
    return least


@jit
def _find(keys: Array, key: np.uint64) -> int:
    # A minimum vectorises; a loop that stops at the first hit does not.
    found = len(keys)
    for j in range(len(keys)):
        found = min(found, j if keys[j] == key else len(keys))
    return found


@jit
def _match(costs: Array, columns: Array, levels: Array, prices: Array) -> int:
    n, m = costs.shape
    owners, via, scanned = np.full(m, -1), np.empty(m, np.int64), np.empty(m, np.int64)
    owned, keys = np.zeros(m, np.uint64), np.empty(m, np.uint64)
    open_prices, distances = np.zeros(m), np.empty(m)
    for start in range(n):
        keys[:] = _UNREACHED
        i, reached, count = start, 0.0, 0
        while i >= 0:
            least = _relax(costs[i], open_prices, levels[i], reached, i, owned, keys, via)
            if least >= _UNREACHED:
                return _INFEASIBLE
            j = _find(keys, least)
            reached = np.uint64(least >> _ONE).view(np.float64)
            scanned[count], distances[count] = j, reached
            count += 1
            keys[j], open_prices[j] = _UNREACHED, np.inf
            i = owners[j]
        for step in range(count):
            column, rise = scanned[step], reached - distances[step]
            prices[column] += rise
            open_prices[column] = prices[column]
            if owners[column] >= 0:
                levels[owners[column]] += rise
        levels[start] += reached
        owned[j] = _ONE
        while j >= 0:
            i = owners[j] = via[j]
            columns[i], j = j, columns[i]
    return _OPTIMAL


@jit
def least_of(values: Array) -> float:
    """Return the minimum, by way of integers of the same order, whose loop vectorises."""
    least = np.int64(0x7FF0 << 48)
    for j in range(len(values)):
        bits = np.float64(values[j]).view(np.int64)
        least = min(least, bits ^ (bits >> 63 & 0x7FFF_FFFF_FFFF_FFFF))
    return np.int64(least ^ (least >> 63 & 0x7FFF_FFFF_FFFF_FFFF)).view(np.float64)


@jit
def scale_row(stored: Array, factor: float, limit: float, magnitude: float, costs: Array) -> None:
    """Fill ``costs`` with the costs to minimise; an invalid entry becomes -inf."""
    for j in range(len(costs)):
        scaled = stored[j] * factor
        costs[j] = min(scaled, limit) if abs(scaled) <= magnitude else -np.inf


@jit
def _unmasked(mask: Array, problem: int, size: int) -> Array:
    return np.flatnonzero(mask[problem]) if len(mask) else np.arange(size)


@jit
def _gather(stored: Array, row_ids: Array, col_ids: Array, turned: bool, costs: Array) -> None:
    if not turned:
        for i in range(len(row_ids)):
            for j in range(len(col_ids)):
                costs[i, j] = stored[row_ids[i], col_ids[j]]
        return
    for first in range(0, len(col_ids), 8):  # Eight at a time fill a cache line of the copy.
        for i in range(len(row_ids)):
            for j in range(first, min(first + 8, len(col_ids))):
                costs[i, j] = stored[col_ids[j], row_ids[i]]


@jit
def solve_batch(
    stored: Array,
    row_mask: Array,
    col_mask: Array,
    factor: float,
    limit: float,
    tolerance: float,
    magnitude: float,
    packed: Array,
    start: int,
    stop: int,
) -> None:
    """Solve problems ``start`` to ``stop`` of ``stored`` [B, N, M] into ``packed``. An empty mask is none."""
    batch, height, width = stored.shape
    lines = batch * (height + width)
    duals, summary = packed[lines:].view(np.float64), packed[2 * lines :].view(np.float64)
    storage = np.empty(height * width)
    for problem in range(start, stop):
        row_ids, col_ids = _unmasked(row_mask, problem, height), _unmasked(col_mask, problem, width)
        rows_at, cols_at = problem * height, batch * height + problem * width
        for at, size in ((rows_at, height), (cols_at, width)):
            packed[at : at + size] = -1
            duals[at : at + size] = 0.0
        turned = len(row_ids) > len(col_ids)
        if turned:
            row_ids, col_ids, rows_at, cols_at = col_ids, row_ids, cols_at, rows_at
        n, m = len(row_ids), len(col_ids)

        costs = storage[: n * m].reshape(n, m)
        columns, levels, prices = np.full(n, -1), np.empty(n), np.zeros(m)
        in_place = not turned and m == width
        if not in_place:
            _gather(stored[problem], row_ids, col_ids, turned, costs)
        status = _OPTIMAL
        for i in range(n):
            if in_place:
                scale_row(stored[problem, row_ids[i]], factor, limit, magnitude, costs[i])
            else:
                scale_row(costs[i], factor, limit, magnitude, costs[i])
            levels[i] = least_of(costs[i])
            if not abs(levels[i]) < np.inf:
                status = max(status, _INVALID if levels[i] < 0 else _INFEASIBLE)
        if status == _OPTIMAL:
            status = _match(costs, columns, levels, prices)

        total, gap = 0.0, 0.0 if status == _OPTIMAL else np.inf
        for i in range(n if status == _OPTIMAL else 0):
            j = columns[i]
            duals[rows_at + row_ids[i]] = (levels[i] - limit if limit < np.inf else levels[i]) / factor
            duals[cols_at + col_ids[j]] = 0.0 - prices[j] / factor
            gap += abs(costs[i, j] + prices[j] - levels[i])
            if costs[i, j] < limit:
                packed[rows_at + row_ids[i]], packed[cols_at + col_ids[j]] = col_ids[j], row_ids[i]
                total += costs[i, j]
        summary[problem], summary[batch + problem] = total / factor + 0.0, gap / abs(factor)
        packed[2 * (lines + batch) + problem] = status
