"""Edge generation: solves a large problem on sparse graphs, each picked at the prices that the last one left.

docs/assignment-design.md tells the method. This loop serves both devices, and waits a few times a pass.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import progress
from .._flow.edges import MAX_NOISE, PICKS, Edges, EdgeSource
from ._matching import GraphSolvers, auction_rounds, empty_matching
from ._problem import NEGLIGIBLE, Scaling, success
from ._result import Assignment, Status

_MAX_COLUMNS = 1 << 23  # so that an edge's number fits in 32 bits
_MAX_ASPECT = 32  # The work on graphs grows with the long side.
_MAX_PASSES = 64
_MAX_KEPT = 8 * PICKS  # edges a row
_SCALING = 8  # of ε, from one pass to the next
_TEMPERATURE, _RADIUS = 1.5, 16  # in ε
_FEW = 0.03  # of the rows: with more unmatched, a graph is too poor to finish by shortest paths
_SETTLED = 0.2  # of the rows: when fewer find a better edge than they had, the graph is nearly whole

Pairs = list[tuple[Tensor, Tensor]]  # rows and columns, which broadcast


def suits_generation(n: int, m: int) -> bool:
    """Say whether ``generate_edges`` takes this size."""
    return m <= min(_MAX_COLUMNS, _MAX_ASPECT * n)


def generate_edges(
    source: EdgeSource, solvers: GraphSolvers, n: int, m: int, scaling: Scaling, device: torch.device
) -> Assignment | None:
    """Return the proved optimum for ``n <= m``, or None if the size or the costs' range does not suit."""
    return _Generation(source, solvers, n, m, scaling, device).solve() if suits_generation(n, m) else None


class _Survey(NamedTuple):
    """The standing matching, as a new graph shows it."""

    excess: Tensor  # what each row pays above its best edge
    improved: float  # how many rows have a better edge than in the last graph
    magnitude: float  # of the pairs' costs, summed
    dearest: float  # the largest price; NaN if any edge is not finite


class _Generation:
    """Rows past ``n`` make the problem square: they take any column for nothing."""

    def __init__(
        self,
        source: EdgeSource,
        solvers: GraphSolvers,
        n: int,
        m: int,
        scaling: Scaling,
        device: torch.device,
    ) -> None:
        self.source, self.solvers, self.n, self.m, self.scaling = source, solvers, n, m, scaling
        self.generator = torch.Generator(device).manual_seed(0)
        self.numbers = torch.arange(m + 1, dtype=torch.int32, device=device)
        self.matching, self.rounds = empty_matching(m, device), auction_rounds(m)
        self.levels = self.matching.prices.clone()  # each row's least offer in the last graph
        self.flat_costs = (
            self.matching.prices.clone()
        )  # what each row pays at most, whichever column it takes
        self.flat_costs[:n] = scaling.limit
        self.first_flat = 0 if scaling.limit < math.inf else n

    def solve(self) -> Assignment | None:
        epsilon, allowance, failures = self._first_prices(), 0.0, 0
        finished: Edges | None = None  # a graph on which the matching is optimal
        complete = False  # whether every row is matched
        for seed in range(_MAX_PASSES if 0 < epsilon < math.inf else 0):
            if finished:
                pairs = self._pick_columns(allowance / MAX_NOISE, seed, exactly=True)
                if result := self._proved(pairs[0][1], allowance):
                    return result
                pairs += self._pick_rows(allowance / MAX_NOISE, seed, exactly=True)
                pairs += [(finished.rows, finished.columns)] * (len(finished.rows) < _MAX_KEPT * self.m)
            else:
                pairs = self._pick_rows(_TEMPERATURE * epsilon, seed, exactly=False)
                pairs += self._pick_columns(_TEMPERATURE * epsilon, seed, exactly=False)
            survey = self._survey(edges := self._graph(pairs))
            # A share each for the row's own pair and the noise, two for the floor, and one to spare
            allowance = self._goal(survey.magnitude) / self.n / 5
            finishing = complete and (survey.improved < _SETTLED * self.m or epsilon <= allowance)
            if not survey.dearest * 2.0**-50 < (allowance if finishing or finished else epsilon):
                return None  # The prices would round the steps away.
            if finished:
                loose = (survey.excess > 2 * allowance).sum().clamp(min=1)
                epsilon = float(survey.excess.sum() / loose) / _SCALING
            if finishing or finished:
                complete = self._finish(edges, epsilon, allowance)
                finished = edges if complete else None
            elif complete := self._refine(edges, epsilon):
                epsilon, failures = epsilon / _SCALING, 0
            elif (failures := failures + 1) > 1:
                epsilon *= 4
            self.matching.prices.sub_(self.matching.prices.min())
            self.levels = edges.least_offers(self.matching.prices)
        return None

    def _costs(self, rows: Tensor, columns: Tensor) -> Tensor:
        rows, columns = (side.contiguous() for side in torch.broadcast_tensors(rows, columns))
        real = rows if self.n == self.m else rows.clamp(max=self.n - 1)
        costs = self.source.costs(real.flatten(), columns.flatten()).view(rows.shape)
        costs.clamp_(max=self.scaling.limit)
        return costs if self.n == self.m else costs.masked_fill_(rows >= self.n, 0)

    def _draw(self, count: int, *shape: int) -> Tensor:
        device = self.numbers.device
        return torch.randint(count, shape, dtype=torch.int32, device=device, generator=self.generator)

    def _first_prices(self) -> float:
        """Take out what each row and column adds to its costs, judging by a few. Returns the first ε."""
        lines, prices = self.numbers[: self.m, None], self.matching.prices
        self.levels[: self.n] = self._costs(lines[: self.n], self._draw(self.m, PICKS)).mean(1)
        sampled = self._draw(self.n, PICKS)
        offers = self._costs(sampled, lines) - self.levels[sampled]
        prices.copy_(-offers.mean(1))
        self.levels[self.n :] = prices.min()
        spreads = (offers + prices[:, None]).abs().mean(1)
        if self.n < self.m:
            spreads += (prices - prices.median()).abs() / 4
        return 4 * (float(spreads.sort().values[3 * self.m // 4]) or float(spreads.mean()))

    def _draw_by_softmin(self, offers: Tensor, temperature: float, takers: int) -> Tensor:
        """Return picks for lines that all get the same ``offers``. The first of each is the best."""
        offers, order = offers.sort(stable=True)
        # Whole weights add up exactly, in any order. The best few keep some at any temperature.
        weights = ((offers[0] - offers) / temperature).exp_().mul_(2**20).long()
        weights[:PICKS] += 2**18
        ends = weights.cumsum(0)
        places = torch.searchsorted(ends, self._draw(2**30, takers, PICKS) * (ends[-1].double() / 2**30))
        places[:, 0] = 0
        return order.int()[places]

    def _pick_rows(self, temperature: float, seed: int, exactly: bool) -> Pairs:
        """Make a pass in which each column draws rows."""
        (_, owners, _, prices), n, m = self.matching, self.n, self.m
        lines = self.numbers[:m, None]
        rows = self.source.pick(True, -self.levels[:n], temperature, 2 * seed, exactly)
        progress.add(m)
        if self.first_flat < m:
            rows = torch.cat([rows, self._draw_by_softmin(self.flat_costs - self.levels, temperature, m)], 1)
        # A vacant column's price has stood still while the others rose, and it would draw all the picks.
        if len(vacant := (owners < 0).nonzero()[:, 0]):
            prices[vacant] = (self.levels[rows[vacant]] - self._costs(rows[vacant], lines[vacant])).amax(1)
        return [(rows, lines)]

    def _pick_columns(self, temperature: float, seed: int, exactly: bool) -> Pairs:
        """Make a pass in which each row draws columns. The draws from the costs come first."""
        prices, lines = self.matching.prices, self.numbers[: self.m, None]
        pairs = [(lines[: self.n], self.source.pick(False, prices, temperature, 2 * seed + 1, exactly))]
        progress.add(self.n)
        if len(flat := lines[self.first_flat :]):
            pairs.append((flat, self._draw_by_softmin(prices, temperature, len(flat))))
        return pairs

    def _graph(self, pairs: Pairs) -> Edges:
        """Join these pairs and the matching's."""
        matched = (self.matching.columns >= 0).nonzero()[:, 0]
        pairs = [*pairs, (matched, self.matching.columns[matched])]
        keys = torch.cat([(row.long() << 32 | column).flatten() for row, column in pairs]).unique()
        rows, columns = (keys >> 32).int(), keys.int()
        return Edges(torch.searchsorted(rows, self.numbers), rows, columns, self._costs(rows, columns))

    def _survey(self, edges: Edges) -> _Survey:
        columns, _, paid, prices = self.matching
        before, self.levels = self.levels, edges.least_offers(prices)
        excess = torch.where(columns >= 0, paid + prices[columns] - self.levels, 0)
        improved = (self.levels < before).sum(dtype=torch.float64)
        dearest = prices.abs().max() + 0 * edges.costs.abs().max()
        return _Survey(excess, *torch.stack([improved, paid[: self.n].abs().sum(), dearest]).tolist())

    def _unmatched(self) -> int:
        return int((self.matching.columns < 0).sum())

    def _refine(self, edges: Edges, epsilon: float) -> bool:
        """Match every row to within ε / 4 of its best edge, if the graph allows. Returns whether it did."""
        for step in (epsilon, epsilon / 4):
            self.solvers.bid(edges, self.matching, step, _RADIUS * epsilon, self.rounds)
            if self._unmatched() > _FEW * self.m + 4:
                return False
        return self._complete(edges)

    def _finish(self, edges: Edges, epsilon: float, allowance: float) -> bool:
        """Match every row to within ``allowance``. Paths alone would take copies of a row one at a time."""
        steps = [max(epsilon, allowance)]
        while steps[-1] > allowance:
            steps.append(max(steps[-1] / _SCALING, allowance))
        for step in steps:
            self.solvers.bid(edges, self.matching, step, 4 * _RADIUS * step, self.rounds)
        return self._complete(edges)

    def _complete(self, edges: Edges) -> bool:
        if self._unmatched():
            self.solvers.augment(edges, self.matching)
        return self._unmatched() == 0

    def _goal(self, magnitude: float) -> float:
        return max(magnitude * NEGLIGIBLE, self.scaling.tolerance * self.n)

    def _proved(self, picks: Tensor, noise: float) -> Assignment | None:
        """Return the result, if an exact pass's best offers, less its ``noise``, close the gap."""
        (columns, _, paid, prices), n = self.matching, self.n
        offers = self._costs(self.numbers[:n, None], picks).add_(prices[picks]).amin(1)
        levels = torch.minimum(offers, paid[:n] + prices[columns[:n]])
        levels = torch.minimum(levels, self.scaling.limit + prices.min())
        # The spare columns must share the least price. Raising prices keeps the levels true.
        floor = prices[columns[n:]].max() if n < self.m else prices.min()
        levels, prices = levels - noise - floor, (prices - floor).clamp_(min=0)
        result = success(columns[:n].long(), paid[:n], levels, prices, self.scaling)
        gap, magnitude = float(result.gap) * abs(self.scaling.factor), float(paid[:n].abs().sum())
        if gap > magnitude * NEGLIGIBLE:
            result.status.fill_(Status.WITHIN_TOLERANCE)
        return result if gap <= self._goal(magnitude) else None
