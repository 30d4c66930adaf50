"""The candidate-list solver for the CPU. It follows the kernels (docs/assignment-design.md)."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch

from ..._core import progress
from ..._core._cpu.distances import Array
from ..._flow.edges import EdgeSource
from ..._runtime.cpu import run_in_threads, stop_if_cancelled
from .._generation import generate_edges
from .._problem import NEGLIGIBLE, Scaling, failure, success
from .._result import Assignment, Status
from . import graph_solvers
from . import loops as loops

_MAX_TRIPS_A_PASS = 16  # Listing a few rows still means a sweep over all the lists.
_LIST = 16
_MAX_ROUNDS, _MAX_REFRESHES = 400, 32  # of one level of the auction
_MAX_CLIMBS = 8
_SCALING = 8

# Given row numbers, yields some of them at a time, a matrix that holds their costs, and where in it.
Tiles = Callable[[Array], Iterable[tuple[Array, Array, Array]]]


def _power_of_two_below(x: float) -> float:
    return 2.0 ** (math.frexp(x)[1] - 1) if 0 < x < math.inf else x


class Overtaken(Exception):
    """Another method has solved the problem first."""

    def __init__(self, result: Assignment) -> None:
        self.result = result


class ListSolver:
    """Solves one problem with no more rows than columns.

    Each row lists its best columns by cost + price, with a bound on all the others. Prices only
    rise, so the bound stays true, and a row is listed again only when a decision depends on it.
    """

    def __init__(
        self,
        n: int,
        m: int,
        tiles: Tiles,
        edges: EdgeSource,
        passes: float,
        scaling: Scaling,
        threaded: bool,
    ) -> None:
        """Edge generation gets a turn once the lists have taken so many ``passes``, or more if m > n."""
        self.n, self.m, self.tiles, self.scaling, self.threaded = n, m, tiles, scaling, threaded
        # Integer costs must end exactly tight, which edge generation does not promise.
        self.edges, self.patience = edges, passes * m if scaling.magnitude == math.inf else math.inf
        self.integer = scaling.magnitude < math.inf and np.floor(scaling.limit) == scaling.limit
        self.listed, self.listed_cost = np.zeros((n, _LIST), np.int64), np.empty((n, _LIST))
        self.bounds, self.paid = np.empty(n), np.zeros(n)
        # How many unmatched rows end a level. With spare columns, each can cost a whole phase later on.
        self.leftover = max(n // (100 if n == m else 400), 4)
        self._reset()

    def _reset(self) -> None:
        self.prices = np.zeros(self.m)
        self.columns, self.owners = np.full(self.n, -1), np.full(self.m, -1)
        self.allowance = self.scaling.tolerance  # what a matched row may pay above its best offer
        self.warm = False

    def solve(self) -> Assignment:
        """Return the optimum, starting again without the auction if its prices cannot prove one."""
        try:
            result = self._attempt(may_bid=True)
            while result is None:
                self._reset()
                result = self._attempt(may_bid=False)
        except Overtaken as rival:
            return rival.result
        return result

    def _attempt(self, may_bid: bool) -> Assignment | None:
        n, m, cpu = self.n, self.m, torch.device("cpu")
        self._relist(np.ones(n, np.bool_), self.prices)
        if (self.bounds == -math.inf).any():
            return failure(Status.INVALID, n, m, cpu)
        if (self.listed_cost[:, 0] == math.inf).any():
            return failure(Status.INFEASIBLE, n, m, cpu)
        last_rise = 0.0
        while (self.columns < 0).any() or self._overpriced().any():
            stop_if_cancelled()
            gain, rise = self._phase()
            if rise == math.inf:
                return failure(Status.INFEASIBLE, n, m, cpu)
            last_rise = rise or last_rise
            if may_bid and not self.warm and (epsilon := self._first_epsilon(gain, last_rise)):
                self._auction(epsilon)
        return self._conclude()

    def _relist(self, chosen: Array, quotes: Array, width: float = 0.0) -> None:
        stop_if_cancelled()
        progress.add(count := int(chosen.sum()))
        self.patience -= max(count, self.n // _MAX_TRIPS_A_PASS)
        if self.patience < 0:
            self.patience = math.inf
            if result := generate_edges(
                self.edges, graph_solvers, self.n, self.m, self.scaling, torch.device("cpu")
            ):
                raise Overtaken(result)
        factor, limit, _, magnitude = self.scaling
        rest = (factor, limit, magnitude, quotes, width, self.listed, self.listed_cost, self.bounds)

        def from_tile(rows: Array, tile: Array, places: Array) -> None:
            work = self.m // 4 if self.threaded else 0
            run_in_threads(
                lambda a, b: loops.relist(rows[a:b], tile, places[a:b], *rest), len(rows), work, self.m
            )

        for piece in self.tiles(np.flatnonzero(chosen)):
            from_tile(*piece)

    def _best_listed(self) -> Array:
        return loops.best_listed(self.listed, self.listed_cost, self.prices)

    def _best_possible(self) -> Array:
        return np.minimum(self._best_listed(), self.bounds)

    def _outlays(self) -> Array:
        """Return each row's cost plus price; -inf if it is unmatched."""
        return np.where(self.columns >= 0, self.paid + self.prices[self.columns], -math.inf)

    def _overpriced(self) -> Array:
        """Mark the vacant columns above the least price. An optimum has none."""
        return (self.owners < 0) & (self.prices > self.prices.min())

    def _release(self, rows: Array) -> None:
        rows = rows & (self.columns >= 0)
        self.owners[self.columns[rows]] = -1
        self.columns[rows] = -1

    def _phase(self) -> tuple[int, float]:
        """Grow shortest-path trees from the vacant columns, raise prices, and move a row in each.

        Once all rows are matched, the trees grow from overpriced columns instead, and one gives up
        its cheapest column. Returns how many rows moved, and the most that a price rose.
        """
        unmatched, floor = self.columns < 0, self.prices.min()
        draining = not unmatched.any()
        levels = np.where(unmatched, self._best_possible(), self._outlays())
        labels = np.where(self._overpriced() if draining else self.owners < 0, 0.0, math.inf)
        reach, following, following_cost = np.full(self.n, math.inf), np.full(self.n, -1), np.empty(self.n)
        lists = self.listed, self.listed_cost, self.prices
        trees = labels, reach, following, following_cost
        rise, queued = math.inf, np.zeros(self.n, np.bool_)
        # Bounds made at quotes that then fall do not hold, so a row stays queued until nothing changes.
        while loops.settle_labels(*lists, self.columns, levels, rise, *trees) or not queued.any():
            if draining:
                new_floor = (self.prices + labels).min()
                rise, movers = new_floor - floor, self.prices[self.columns] + reach <= new_floor
                quotes = np.maximum(self.prices + np.minimum(labels, rise), new_floor)
                quotes[(self.prices == floor) & (labels == math.inf)] = new_floor
            else:
                movers = unmatched & (reach <= rise) & (reach < math.inf)
                rise = reach[movers].max() if movers.any() else rise
                quotes = self.prices + np.minimum(labels, rise)
            rises = np.where(unmatched & (reach > rise), 0, np.minimum(reach, rise))
            queued |= (rises > 0) & (levels + rises - self.allowance > self.bounds)
            if not queued.any():
                break
            self._relist(queued, quotes)
        self.prices = quotes
        moved = loops.augment(
            np.flatnonzero(movers), self.columns, self.owners, self.paid, following, following_cost
        )
        return moved, float(rise)

    def _first_epsilon(self, gain: int, last_rise: float) -> float | None:
        """Return the auction's first ε, if exact phases would be slow without it."""
        unmatched = int((self.columns < 0).sum())
        square, stalled = self.m - self.n <= self.n // 64, gain < unmatched // 16
        if unmatched <= 2 * self.leftover or not (square or stalled):
            return None
        excess = self.listed_cost + self.prices[self.listed] - self._best_listed()[:, None]
        gaps = np.where(excess > 0, excess, math.inf).min(1)
        epsilon = 4 * _power_of_two_below(float(np.partition(gaps, self.n // 2)[self.n // 2]))
        if epsilon == math.inf and stalled:
            epsilon = _power_of_two_below(last_rise)
        if not 2.0**-900 < epsilon < 2.0**900:
            return None
        return max(epsilon, 1.0) if self.integer else epsilon

    def _auction(self, first: float) -> None:
        """Bring the prices near the optimum's, and keep the pairs that are tight at them."""
        self.warm, epsilon = True, first
        for climbs_left in reversed(range(_MAX_CLIMBS + 1)):
            if self._level(epsilon, climbing=climbs_left > 0) or not climbs_left:
                break
            epsilon *= _SCALING
        while (self._outlays() - self._best_listed() > self.allowance).sum() > self.n // 6:
            if epsilon <= (1 if self.integer else first * 2.0**-40):
                break
            mean_cost = np.abs(self.paid[self.columns >= 0]).sum() / self.n
            if not self.integer and epsilon <= min(mean_cost * 2.0**-36, first * 2.0**-20):
                # Copies of one row never all get exactly their best offer, and would need a phase each.
                self.allowance = max(self.allowance, epsilon)
                break
            epsilon = max(epsilon / _SCALING, 1.0) if self.integer else epsilon / _SCALING
            self._level(epsilon, climbing=False)
        self._relist((self.columns < 0) | (self._outlays() - self.allowance > self.bounds), self.prices)
        self._release(self._outlays() - self._best_possible() > self.allowance)

    def _level(self, epsilon: float, climbing: bool) -> bool:
        """Bid at one ε until few rows are left. Returns False if ε is too small to get there."""
        self.prices = np.ceil(self.prices / epsilon) * epsilon  # so that equal columns tie exactly
        self._release(self._outlays() - self._best_possible() > epsilon)
        leftover = self.leftover
        rounds = refreshes = 0
        while True:
            lists = self.listed, self.listed_cost, self.bounds
            state = *lists, self.prices, self.columns, self.owners, self.paid
            taken, unmatched = loops.bid(*state, epsilon, leftover, _MAX_ROUNDS - rounds)
            rounds += max(taken, 1)
            if rounds >= _MAX_ROUNDS or refreshes >= _MAX_REFRESHES:
                return unmatched <= max(2 * leftover, self.n // 64)
            if unmatched > leftover:
                if climbing and refreshes >= 3 and unmatched > self.n // 8:
                    return False
                refreshes += 1
                self._relist(self._best_listed() > self.bounds, self.prices, epsilon)
            elif self._overpriced().sum() > unmatched + leftover:
                # The spare columns must be the cheapest, so they bid as one and the floor rises.
                spare = self.m - self.n
                floor = max(np.partition(self.prices, spare)[spare], self.prices.min() + epsilon)
                self._release(self.prices[self.columns] < floor)
                np.maximum(self.prices, floor, out=self.prices)
            else:
                return True

    def _conclude(self) -> Assignment | None:
        outlays, floor = self._outlays(), self.prices.min()
        levels = np.minimum(self._best_possible(), outlays)
        gap = (outlays - levels).sum()
        if self.integer:
            negligible, rounding = 0.0, 0.0 if self.prices.max() < 2.0**52 else math.inf
        else:
            negligible = np.abs(self.paid).sum() * NEGLIGIBLE
            rounding = self.prices[self.columns].sum() * 2.0**-50
        if self.warm and gap + rounding > negligible + self.scaling.tolerance * self.n:
            return None
        is_optimal = self.scaling.tolerance == 0 or gap <= negligible
        status = Status.OPTIMAL if is_optimal else Status.WITHIN_TOLERANCE
        columns, paid, least, prices = map(
            torch.from_numpy, (self.columns, self.paid, levels - floor, self.prices - floor)
        )
        return success(columns, paid, least, prices, self.scaling, status)
