"""Shortest augmenting paths for the CPU: ``reference.py``'s method, in loops that vectorise."""

import numpy as np

from ..._core._cpu.distances import Array
from ..._runtime.cpu import jit
from .._result import Status

_OPTIMAL, _INFEASIBLE, _INVALID = int(Status.OPTIMAL), int(Status.INFEASIBLE), int(Status.INVALID)

# A distance is never negative, so its bits order as it does, and the sign bit can be shifted out.
# The low bit then sends ties to a vacant column, which ends the search.
_UNREACHED = np.uint64(0x7FF0 << 49)
_ONE = np.uint64(1)


@jit
def ordered(x: float) -> int:
    """Map a float to an integer of the same order, since only a minimum of integers vectorises."""
    bits = np.float64(x).view(np.int64)
    return bits ^ (bits >> 63 & 0x7FFF_FFFF_FFFF_FFFF)  # type: ignore[return-value]


@jit
def unordered(key: int) -> float:
    """Invert ``ordered``."""
    return np.int64(key ^ (key >> 63 & 0x7FFF_FFFF_FFFF_FFFF)).view(np.float64)


@jit
def checked_cost(stored: float, factor: float, limit: float, magnitude: float) -> float:
    """Return the cost to minimise, or -inf for an invalid entry."""
    scaled = stored * factor
    return min(scaled, limit) if abs(scaled) <= magnitude else -np.inf


@jit
def find_levels(stored: Array, factor: float, limit: float, magnitude: float, levels: Array) -> int:
    """Set each row's level to its least cost, and return the status as far as that shows it."""
    status = _OPTIMAL
    for i in range(stored.shape[0]):
        least = ordered(np.inf)
        for j in range(stored.shape[1]):
            least = min(least, ordered(checked_cost(stored[i, j], factor, limit, magnitude)))
        levels[i] = unordered(least)
        if not abs(levels[i]) < np.inf:
            status = max(status, _INVALID if levels[i] < 0 else _INFEASIBLE)
    return status


@jit
def _find(keys: Array, key: np.uint64) -> int:
    # A minimum vectorises, if it has a function to itself; a loop that stops at the first hit does not.
    found = len(keys)
    for j in range(len(keys)):
        found = min(found, j if keys[j] == key else len(keys))
    return found


@jit
def _only_column_at(costs: Array, factor: float, level: float) -> int:
    """Return -1 if there is none, or several. One sum counts them in its high half."""
    total = 0
    for j in range(len(costs)):
        total += (1 << 32) + j if costs[j] * factor == level else 0
    return total - (1 << 32) if total >> 32 == 1 else -1


@jit
def match_cheapest(
    stored: Array, factor: float, limit: float, magnitude: float, columns: Array, levels: Array
) -> tuple[int, int]:
    """Do ``find_levels``, and give each row its cheapest column. Also returns how many found it taken.

    A row with a choice waits, so that it takes nothing that another needs.
    """
    status, clashes, is_taken = _OPTIMAL, 0, np.zeros(stored.shape[1], np.bool_)
    for i in range(len(stored)):
        status = max(status, find_levels(stored[i : i + 1], factor, limit, magnitude, levels[i : i + 1]))
        j = _only_column_at(stored[i], factor, levels[i])
        if j >= 0 and is_taken[j]:
            clashes += 1
        elif j >= 0:
            columns[i], is_taken[j] = j, True
    return status, clashes


@jit
def match_rows(
    stored: Array, factor: float, limit: float, columns: Array, levels: Array, prices: Array, max_steps: float
) -> int:
    """Match rows in turn, until done or past ``max_steps``. Returns the steps taken; -1 if infeasible."""
    n, m = stored.shape
    owners, via, scanned = np.full(m, -1), np.empty(m, np.int64), np.empty(n, np.int64)
    owned, keys = np.zeros(m, np.uint64), np.empty(m, np.uint64)
    open_prices, distances = prices.copy(), np.empty(n)  # A scanned column's open price is +inf.
    for i in range(n):
        if columns[i] >= 0:
            owners[columns[i]], owned[columns[i]] = i, _ONE
    steps = 0
    for start in range(n):
        if columns[start] >= 0 or steps > max_steps:
            continue
        for j in range(m):
            keys[j] = _UNREACHED
        row, reached, count = start, 0.0, 0
        while row >= 0:
            least, level = _UNREACHED, levels[row]
            unsigned_row = np.uint64(row)  # spares the loop Numba's test for a negative index
            for j in range(m):
                slack = min(stored[unsigned_row, j] * factor, limit) + open_prices[j] - level
                through = reached + slack if slack > 0 else reached
                key, known = np.float64(through).view(np.uint64) << _ONE | owned[j], keys[j]
                via[j] ^= (via[j] ^ row) & -np.int64(key < known)  # A conditional store would be slower.
                keys[j] = key = min(key, known)
                least = min(least, key)
            if least >= _UNREACHED:
                return -1
            nearest = _find(keys, least)
            reached = np.uint64(least >> _ONE).view(np.float64)
            scanned[count], distances[count] = nearest, reached
            count += 1
            keys[nearest], open_prices[nearest] = _UNREACHED, np.inf
            row = owners[nearest]
        steps += count
        for step in range(count):
            column, rise = scanned[step], reached - distances[step]
            prices[column] += rise
            open_prices[column] = prices[column]
            if owners[column] >= 0:
                levels[owners[column]] += rise
        levels[start] += reached
        owned[nearest] = _ONE
        while nearest >= 0:
            row = owners[nearest] = via[nearest]
            columns[row], nearest = nearest, columns[row]
    return steps


@jit
def _unmasked(mask: Array, problem: int, size: int) -> Array:
    ids, count = np.empty(size, np.int64), 0
    for k in range(size):
        ids[count] = k
        count += len(mask) == 0 or mask[problem, k]
    return ids[:count]


@jit
def _gathered(stored: Array, row_ids: Array, col_ids: Array, turned: bool) -> Array:
    if len(row_ids) == stored.shape[0] and len(col_ids) == stored.shape[1] and not turned:
        return stored
    matrix = np.empty((len(row_ids), len(col_ids)), stored.dtype)
    n, m = matrix.shape
    rows, cols = row_ids.astype(np.uint64), col_ids.astype(np.uint64)  # Unsigned indices need no sign test.
    blocked = m - m % 8 if turned else 0
    for first in range(0, blocked, 8):  # Turning eight at a time fills a cache line of the copy.
        for i in range(n):
            for k in range(8):
                matrix[i, np.uint64(first + k)] = stored[cols[np.uint64(first + k)], rows[i]]
    for i in range(n):
        for j in range(np.uint64(blocked), np.uint64(m)):
            matrix[i, j] = stored[cols[j], rows[i]] if turned else stored[rows[i], cols[j]]
    return matrix


@jit
def solve_batch(
    stored: Array,
    row_mask: Array,
    col_mask: Array,
    factor: float,
    limit: float,
    magnitude: float,
    packed: Array,
    start: int,
    stop: int,
) -> None:
    """Solve problems ``start`` to ``stop`` of ``stored`` [B, N, M] into ``packed``. An empty mask is none."""
    batch, height, width = stored.shape
    lines = batch * (height + width)
    duals, summary = packed[lines:].view(np.float64), packed[2 * lines :].view(np.float64)
    for problem in range(start, stop):
        row_ids, col_ids = _unmasked(row_mask, problem, height), _unmasked(col_mask, problem, width)
        rows_at, cols_at = problem * height, batch * height + problem * width
        for at, size in ((rows_at, height), (cols_at, width)):
            for k in range(at, at + size):
                packed[k], duals[k] = -1, 0.0
        turned = len(row_ids) > len(col_ids)
        if turned:
            row_ids, col_ids, rows_at, cols_at = col_ids, row_ids, cols_at, rows_at
        n, m = len(row_ids), len(col_ids)

        matrix = _gathered(stored[problem], row_ids, col_ids, turned)
        columns, levels, prices = np.full(n, -1), np.empty(n), np.zeros(m)
        status = match_cheapest(matrix, factor, limit, magnitude, columns, levels)[0]
        if status == _OPTIMAL and match_rows(matrix, factor, limit, columns, levels, prices, np.inf) < 0:
            status = _INFEASIBLE

        total, gap = 0.0, 0.0 if status == _OPTIMAL else np.inf
        for i in range(n if status == _OPTIMAL else 0):
            j = columns[i]
            cost = min(matrix[i, j] * factor, limit)
            duals[rows_at + row_ids[i]] = (levels[i] - limit if limit < np.inf else levels[i]) / factor
            duals[cols_at + col_ids[j]] = 0.0 - prices[j] / factor
            gap += abs(cost + prices[j] - levels[i])
            if cost < limit:
                packed[rows_at + row_ids[i]], packed[cols_at + col_ids[j]] = col_ids[j], row_ids[i]
                total += cost
        summary[problem], summary[batch + problem] = total / factor + 0.0, gap / abs(factor)
        packed[2 * (lines + batch) + problem] = status
