"""Shortest augmenting paths for the CPU: ``reference.py``'s method, in loops that vectorise."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from ..._core._cpu.distances import Array
from ..._runtime import cdiv
from ..._runtime.cpu import jit
from .._result import Status
from .bids import LEVERAGE, match_by_bids
from .gathering import gathered, unmasked
from .offers import at_most, lesser, padded

_OPTIMAL, _INFEASIBLE = int(Status.OPTIMAL), int(Status.INFEASIBLE)


@jit
def _distance(
    stored: float, factor: float, limit: float, price: float, level: float, reached: float
) -> float:
    """Return that of a column, through a row that is ``reached``."""
    return lesser(stored * factor, limit) + price - level + reached


@jit
def match_rows(
    stored: Array, factor: float, limit: float, columns: Array, levels: Array, prices: Array, max_steps: float
) -> int:
    """Match rows in turn, until done or past ``max_steps``. Returns the steps taken; -1 if infeasible."""
    n, m = stored.shape
    owners, queue, reaches = np.full(m, -1), np.empty(n, np.int64), np.empty(n)
    open_prices, distances = padded(prices), padded(prices)  # Both are +inf for a column in the queue.
    vacant, nearest = np.full(cdiv(m, 64), -1), np.empty(cdiv(m, 64), np.int64)  # a bit for each column
    for i in range(n):
        if columns[i] >= 0:
            owners[columns[i]] = i
            vacant[columns[i] >> 6] ^= 1 << (columns[i] & 63)
    steps = 0
    for start in range(n):
        if columns[start] >= 0 or steps > max_steps:
            continue
        for j in range(m):
            distances[j] = np.inf
        row, reached, scanned, queued, column = start, 0.0, 0, 0, -1
        while True:
            least, level = np.inf, levels[row]
            first = np.uint64(row)  # spares the loops Numba's test for a negative index
            if scanned < queued:  # Two tied rows share a pass. A function for both loops would cost a tenth.
                second, scanned = np.uint64(owners[queue[scanned]]), scanned + 1
                second_level = levels[second]
                for j in range(m):
                    through = lesser(
                        _distance(stored[first, j], factor, limit, open_prices[j], level, reached),
                        _distance(stored[second, j], factor, limit, open_prices[j], second_level, reached),
                    )
                    distances[j] = known = lesser(through, distances[j])
                    least = lesser(known, least)
            else:
                for j in range(m):
                    through = _distance(stored[first, j], factor, limit, open_prices[j], level, reached)
                    distances[j] = known = lesser(through, distances[j])
                    least = lesser(known, least)
            if scanned == queued:
                reached = max(least, reached)  # Rounding can put an offer below its row's level.
            if reached == np.inf:
                return -1
            if least <= reached:  # A vacant column at that distance ends the search. The others are queued.
                for word in range(len(nearest)):
                    nearest[word] = at_most(distances, 64 * word, reached)
                    if nearest[word] & vacant[word]:
                        column = 64 * word + trailing_zeros(nearest[word] & vacant[word])
                        break
                if column >= 0:
                    break
                for word in range(len(nearest)):
                    bits = nearest[word]
                    while bits:
                        j, bits = 64 * word + trailing_zeros(bits), bits & bits - 1
                        queue[queued], reaches[queued], queued = j, reached, queued + 1
                        distances[j] = open_prices[j] = np.inf
            row, scanned = owners[queue[scanned]], scanned + 1
        steps += scanned + 1
        vacant[column >> 6] ^= 1 << (column & 63)

        # Going back over the scanned rows finds the path, which is quicker than noting each column's parent.
        distance, price = reached, prices[column]
        for step in range(queued - 1, -1, -1):
            own, rise = queue[step], reached - reaches[step]
            row = owners[own]
            if step < scanned and (
                _distance(stored[row, column], factor, limit, price, levels[row], reaches[step]) <= distance
            ):
                owners[column], columns[row] = row, column
                column, distance, price = own, reaches[step], prices[own]
            levels[row] += rise
            open_prices[own] = prices[own] = prices[own] + rise
        owners[column], columns[start] = start, column
        levels[start] += reached
    return steps


@jit
def _match_square(stored: Array, factor: float, columns: Array, levels: Array, prices: Array) -> int:
    """Do ``match_rows`` after lowering each price until some row is indifferent, which halves the search."""
    excess = np.full(len(prices), np.inf)
    for i in range(len(stored)):
        level = levels[i]
        for j in range(len(prices)):
            excess[j] = lesser(stored[i, j] * factor - level, excess[j])
    for j in range(len(prices)):
        prices[j] = -excess[j] if excess[j] < np.inf else 0.0
    steps, floor = match_rows(stored, factor, np.inf, columns, levels, prices, np.inf), prices.min()
    for j in range(len(prices)):  # As from every solver, no price is negative.
        prices[j], levels[j] = prices[j] - floor, levels[j] - floor
    return steps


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
        row_ids, col_ids = unmasked(row_mask, problem, height), unmasked(col_mask, problem, width)
        rows_at, cols_at = problem * height, batch * height + problem * width
        for at, size in ((rows_at, height), (cols_at, width)):
            for k in range(at, at + size):
                packed[k], duals[k] = -1, 0.0
        turned = len(row_ids) > len(col_ids)
        if turned:
            row_ids, col_ids, rows_at, cols_at = col_ids, row_ids, cols_at, rows_at
        n, m = len(row_ids), len(col_ids)

        matrix = gathered(stored[problem], row_ids, col_ids, turned)
        columns, levels, prices = np.full(n, -1), np.empty(n), np.zeros(m)
        status, clashes = match_by_bids(matrix, factor, limit, magnitude, LEVERAGE, columns, levels, prices)
        # Reducing a square's columns takes a pass, which rows that seldom clash may never repay.
        trial = np.inf if n < m or limit < np.inf else 2.0 * n if clashes <= n // 8 else -1.0
        steps = 0
        if status == _OPTIMAL and trial > 0:
            steps = match_rows(matrix, factor, limit, columns, levels, prices, trial)
        if steps > trial and status == _OPTIMAL:
            steps = _match_square(matrix, factor, columns, levels, prices)
        if status == _OPTIMAL and steps < 0:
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


@jit
def solve_one(
    stored: Array, factor: float, limit: float, magnitude: float, lines: Array
) -> tuple[int, float]:
    """Return one problem's status and total. ``lines`` gets the rows' columns, and then the columns' rows.

    Unpacking these in Python would take a third of a small call.
    """
    packed, no_mask = np.empty(2 * len(lines) + 3, np.int64), np.empty((0, 0), np.bool_)
    start, stop = np.int64(0), np.int64(1)  # For literals, Numba would compile solve_batch again.
    solve_batch(stored[np.newaxis], no_mask, no_mask, factor, limit, magnitude, packed, start, stop)
    for k in range(len(lines)):
        lines[k] = packed[k]
    return packed[-1], packed.view(np.float64)[-3]
