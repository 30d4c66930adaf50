"""Shortest augmenting paths for the CPU: ``reference.py``'s method, in loops that vectorise."""

from typing import Any

import numpy as np
from llvmlite.ir import FunctionType
from numba import float64
from numba.extending import intrinsic

from ..._core._cpu.distances import Array
from ..._runtime.cpu import jit
from .._result import Status

_OPTIMAL, _INFEASIBLE, _INVALID = int(Status.OPTIMAL), int(Status.INFEASIBLE), int(Status.INVALID)


@intrinsic
def lesser(typing: Any, a: Any, b: Any) -> Any:
    """Return the least of two floats that are not NaN. Unlike ``min``, a loop of these vectorises."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        double = arguments[0].type
        function = builder.module.declare_intrinsic(
            "llvm.minnum", [double], FunctionType(double, [double] * 2)
        )
        return builder.call(function, arguments, fastmath=("nnan", "nsz"))

    return float64(float64, float64), generate


@jit
def checked_cost(stored: float, factor: float, magnitude: float) -> float:
    """Return the scaled cost, or -inf for an invalid entry."""
    scaled, invalid = stored * factor, -np.inf * magnitude  # A constant would stop loops from vectorising.
    return scaled if abs(scaled) <= magnitude else invalid


@jit
def _distance(
    stored: float, factor: float, limit: float, price: float, level: float, reached: float
) -> float:
    """Return that of a column, through a row that is ``reached``."""
    return reached - lesser(level - (lesser(stored * factor, limit) + price), 0.0)


@jit
def _least_rank_at(distances: Array, distance: float, ranks: Array) -> int:
    # A minimum vectorises, if it has a function to itself; a loop that stops at the first hit does not.
    found = beyond = 2.0 * len(ranks)
    for j in range(len(distances)):
        rank = ranks[j]
        found = lesser(rank if distances[j] == distance else beyond, found)
    return int(found)


@jit
def match_cheapest(
    stored: Array, factor: float, limit: float, magnitude: float, columns: Array, levels: Array
) -> tuple[int, int]:
    """Set each row's level to its least cost, and give it that column. A row with a choice waits, so that it
    takes nothing that another needs.

    Returns the status as far as that shows it, and how many rows found their column taken.
    """
    status, clashes, is_taken = _OPTIMAL, 0, np.zeros(stored.shape[1], np.bool_)
    for i in range(len(stored)):
        least, found = np.inf, 0
        for j in range(stored.shape[1]):
            least = lesser(checked_cost(stored[i, j], factor, magnitude), least)
        levels[i] = least = lesser(least, limit)
        if not abs(least) < np.inf:
            status = max(status, _INVALID if least < 0 else _INFEASIBLE)
        for j in range(stored.shape[1]):  # One sum counts them in its high half.
            found += (1 << 32) + j if stored[i, j] * factor == least else 0
        if found >> 32 == 1:
            j = found - (1 << 32)
            clashes += is_taken[j]
            if not is_taken[j]:
                columns[i], is_taken[j] = j, True
    return status, clashes


@jit
def match_rows(
    stored: Array, factor: float, limit: float, columns: Array, levels: Array, prices: Array, max_steps: float
) -> int:
    """Match rows in turn, until done or past ``max_steps``. Returns the steps taken; -1 if infeasible."""
    n, m = stored.shape
    owners, scanned = np.full(m, -1), np.empty(n, np.int64)
    # A column's rank is its number, plus m if it is owned: ties go to a vacant one, which ends the search.
    ranks, distances, reaches = np.arange(m).astype(np.float64), np.empty(m), np.empty(n)
    open_prices = prices.copy()  # A scanned column's is +inf.
    for i in range(n):
        if columns[i] >= 0:
            owners[columns[i]], ranks[columns[i]] = i, m + columns[i]
    steps = 0
    for start in range(n):
        if columns[start] >= 0 or steps > max_steps:
            continue
        for j in range(m):
            distances[j] = np.inf
        row, reached, count = start, 0.0, 0
        while row >= 0:
            least, level = np.inf, levels[row]
            unsigned_row = np.uint64(row)  # spares the loop Numba's test for a negative index
            for j in range(m):
                through = _distance(stored[unsigned_row, j], factor, limit, open_prices[j], level, reached)
                distances[j] = known = lesser(through, distances[j])
                least = lesser(known, least)
            if least == np.inf:
                return -1
            rank = _least_rank_at(distances, least, ranks)
            nearest, reached = rank - m if rank >= m else rank, least
            scanned[count], reaches[count] = nearest, reached
            count += 1
            distances[nearest] = open_prices[nearest] = np.inf
            row = owners[nearest]
        steps += count
        ranks[nearest] += m

        # Going back over the scanned rows finds the path, which is quicker than noting each column's parent.
        column, distance = nearest, reached
        open_prices[column] = price = prices[column]
        for step in range(count - 2, -1, -1):
            own, rise = scanned[step], reached - reaches[step]
            row = owners[own]
            if _distance(stored[row, column], factor, limit, price, levels[row], reaches[step]) <= distance:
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
    # A strip's lines stay in the cache while they are turned, unless their stride puts them in a few sets.
    strip = m if not turned else 128 if stored.strides[0] % 512 else 8
    for first in range(0, m, max(strip, 1)):
        for i in range(n):
            row = rows[i]
            for j in range(np.uint64(first), np.uint64(min(first + strip, m))):
                matrix[i, j] = stored[cols[j], row] if turned else stored[row, cols[j]]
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
        status, clashes = match_cheapest(matrix, factor, limit, magnitude, columns, levels)
        if status == _OPTIMAL and n == m and limit == np.inf and clashes > n // 8:
            steps = _match_square(matrix, factor, columns, levels, prices)
        elif status == _OPTIMAL:
            steps = match_rows(matrix, factor, limit, columns, levels, prices, np.inf)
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
