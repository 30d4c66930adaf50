"""The passes of edge generation. Each keeps a line's best offer in every slot, and then the best slots."""

import numpy as np

from ..._core._cpu.distances import Array
from ..._runtime.cpu import jit, jit_with_sums_in_any_order

SLOTS = 128
_BLOCK = 1024  # columns at a time, down a matrix

# Each of the next loops vectorises only in a function of its own.


@jit
def _lower_along(costs: Array, factor: float, prices: Array, noise: Array, best: Array, lines: Array) -> None:
    for first in range(0, len(costs), SLOTS):
        some_costs, some_prices, some_noise = costs[first:], prices[first:], noise[first:]
        for slot in range(min(SLOTS, len(some_costs))):
            offer, known = some_costs[slot] * factor + some_prices[slot] + some_noise[slot], best[slot]
            lines[slot] ^= (lines[slot] ^ first) & -np.int64(offer < known)
            best[slot] = min(known, offer)


@jit
def _lower_across(
    costs: Array, factor: float, price: float, noise: Array, line: int, best: Array, lines: Array
) -> None:
    for j in range(len(costs)):
        offer, known = costs[j] * factor + price + noise[j], best[j]
        lines[j] ^= (lines[j] ^ line) & -np.int64(offer < known)
        best[j] = min(known, offer)


@jit
def _fill_costs(point: Array, coordinates: Array, power: int, costs: Array) -> None:
    costs[:] = 0
    for d in range(len(point)):
        own, others = point[d], coordinates[d]
        if power:
            for j in range(len(costs)):
                costs[j] += (own - others[j]) * (own - others[j])
        else:
            for j in range(len(costs)):
                costs[j] += own * others[j]
    if power == 1:
        for j in range(len(costs)):
            costs[j] = np.sqrt(costs[j])


@jit
def _take_best(best: Array, lines: Array, offers: Array, picks: Array) -> None:
    """``lines`` holds the first number of the run of ``SLOTS`` that each slot's best came from."""
    offers[:], picks[:] = np.inf, 0
    for slot in range(SLOTS):
        offer = best[slot]
        if offer < offers[-1]:
            place = len(offers) - 1
            while place > 0 and offers[place - 1] > offer:
                offers[place], picks[place] = offers[place - 1], picks[place - 1]
                place -= 1
            offers[place], picks[place] = offer, lines[slot] + slot


@jit
def pick_along(tile: Array, factor: float, prices: Array, noise: Array, shifts: Array, picks: Array) -> None:
    """Pick columns for each row of ``tile``. Row i reads ``noise`` from ``shifts[i]`` on."""
    best, lines, offers = np.empty(SLOTS), np.zeros(SLOTS, np.int64), np.empty(picks.shape[1])
    for i in range(len(tile)):
        best[:] = np.inf
        _lower_along(tile[i], factor, prices, noise[shifts[i] :], best, lines)
        _take_best(best, lines, offers, picks[i])


@jit
def pick_down(
    matrix: Array, start: int, factor: float, prices: Array, noise: Array, shifts: Array, picks: Array
) -> None:
    """Pick rows for the columns from ``start`` on. Row i reads ``noise`` from ``shifts[i]`` on."""
    best, lines = np.empty((SLOTS, _BLOCK + 8)), np.zeros((SLOTS, _BLOCK + 8), np.int64)  # 8 against aliasing
    offers = np.empty(picks.shape[1])
    for first in range(0, len(picks), _BLOCK):
        count, left = min(_BLOCK, len(picks) - first), start + first
        for slot in range(SLOTS):
            best[slot] = np.inf
            for i in range(slot, len(matrix), SLOTS):
                costs, some_noise = matrix[i, left : left + count], noise[shifts[i] + left :]
                _lower_across(costs, factor, prices[i], some_noise, i - slot, best[slot], lines[slot])
        for j in range(count):
            _take_best(best[:, j], lines[:, j], offers, picks[first + j])


@jit
def pick_among_points(
    x: Array, coordinates: Array, power: int, factor: float, prices: Array, noise: Array, shifts: Array,
    picks: Array,
) -> None:  # fmt: skip
    """As ``pick_along``, for points [R, D] and the ``coordinates`` [D, M] of others. It suits a small D."""
    costs = np.empty((1, len(prices)))
    for i in range(len(x)):
        _fill_costs(x[i], coordinates, power, costs[0])
        pick_along(costs, factor, prices, noise, shifts[i:], picks[i:])


@jit_with_sums_in_any_order
def pair_costs(x: Array, y: Array, power: int, rows: Array, columns: Array, costs: Array) -> None:
    """Write the costs of pairs of points."""
    for pair in range(len(rows)):
        one, other, total = x[rows[pair]], y[columns[pair]], 0.0
        for d in range(len(one)):
            total += (one[d] - other[d]) * (one[d] - other[d]) if power else one[d] * other[d]
        costs[pair] = np.sqrt(total) if power == 1 else total
