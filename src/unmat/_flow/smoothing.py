"""Prices for the simplex to start from: Sinkhorn on sampled graphs, at a falling temperature."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .edges import PICKS
from .passes import Passes, key_of

MOST_SCALING = math.exp(200)
# Round k goes k / (k + this) further than Sinkhorn's step. The last rounds count down, to end the ringing.
OVERSHOOT_DELAY = 3.0
_COOLING, _MAX_LEVELS, _MAX_REPEATS = 5, 24, 6
# A graph that is drawn at one temperature is balanced at a lower one. Its edges lean to the old prices by the
# ratio of the two, so a whole step would go too far.
_SHARPENING, _DAMPING = 8, 0.9
_TOLERANCE, _FAILURE = 1e-3, 0.05  # of the mass
_LAG = 4  # tolerances. Colder levels move prices less, and could not make up for a larger error.
_LONGEST_STEP = 20  # temperatures: nearly all that `MOST_SCALING` lets a price move
_ROWS_A_COLUMN = 0.2  # the tolerance of a tall problem
# Errors have to cross the graph, whose width goes as a root of its size.
_LEAST_ROUNDS, _ROUNDS_A_ROOT = 100, 3
_IN_USE = 0.05  # of the lighter end's weight
# For each line of the short side and of the long: when fewer edges go out of use, a level saves few pivots.
_SETTLED = 0.3, 0.02
_NO_DRAW = 30  # temperatures above the best offer
# Where every column takes so many rows, their picks suffice, and the columns' own are not renewed.
# A few rows may be heavier than that, and are offered every column.
_TALL = 256
_COLDEST = 1e-200
_TIED = 1e-7  # of the paid costs: edges that stay in use at such a temperature are ties
_HIDDEN = 1e6  # Prices of so many times the paid costs are those of unused sentinels.


class Scaled(NamedTuple):
    """A graph whose flows are its ``kernel`` times the ``scalings`` of both ends. Each edge is two arcs."""

    starts: Tensor  # int64 [N + M + 1]: where each node's arcs begin
    others: Tensor  # int32: an arc's other node
    kernel: Tensor
    weights: Tensor  # float64 [N + M]
    scalings: Tensor
    n: int
    unit_rows: int


def _first_prices(passes: Passes) -> tuple[Tensor, float]:
    """Take out what each row and column adds to its costs, judging by a few. Returns a temperature too."""
    some = torch.randint(passes.real_rows, (2 * PICKS, 1), device=passes.device, generator=passes.generator)
    costs = passes.costs(some.int(), passes.numbers[: passes.m]).nan_to_num_(posinf=math.nan)
    offers = costs - costs.nanmean(1, keepdim=True)
    prices = -offers.nanmean(0).nan_to_num_()
    spread = (offers + prices).abs_().nanmean() + 2.0**-30 * costs.abs_().nanmean()
    return prices, max(float(spread.nan_to_num_()), _COLDEST)


def _scaled(
    rows: Tensor, columns: Tensor, exponents: Tensor, n: int, weights: Tensor, unit_rows: int
) -> Scaled:
    (by_column, order), kernel = (columns + n).sort(stable=True), exponents.clamp_(max=300).exp_()
    nodes = torch.arange(len(weights) + 1, dtype=torch.int32, device=weights.device)
    starts = torch.searchsorted(torch.cat([rows, by_column]), nodes)
    others, kernel = torch.cat([columns + n, rows[order]]), torch.cat([kernel, kernel[order]])
    return Scaled(starts, others, kernel, weights, torch.ones_like(weights), n, unit_rows)


def _north_west_corner(supplies: Tensor, demands: Tensor) -> Tensor:
    """Return the keys of a plan that pays no heed to the costs."""
    stops = supplies.cumsum(0)[:-1], demands.cumsum(0)[:-1]
    starts = torch.cat([supplies.new_zeros(1), *stops])
    return key_of(*(torch.searchsorted(side, starts, right=True) for side in stops))


class Start(NamedTuple):
    """Where the simplex begins."""

    keys: Tensor  # of a graph
    columns: Tensor  # [N, per_row]: drawn from its flow, the best first
    prices: Tensor


class _Level(NamedTuple):
    """How a graph was balanced."""

    keys: Tensor
    picks: Tensor  # the rows'
    offers: Tensor  # theirs, in temperatures: the flow goes as exp(-offer)
    steps: Tensor  # of the prices
    error: float  # over the mass
    paid: float  # the mean magnitude of the costs, under the flow
    exhausted: float  # the share of rows whose last picks were no draws, but all that was left


class Smoothing:
    """Prices on their way."""

    def __init__(
        self,
        passes: Passes,
        supplies: Tensor,
        demands: Tensor,
        balance: Callable[[Scaled, int, float], Tensor],
    ) -> None:
        weights = torch.cat([supplies, demands]).double()
        self.passes, self.weights, self.balance = passes, weights, balance
        self.mass, logs = float(weights[: passes.n].sum()), weights.log()
        self.row_logs, self.column_logs = logs[: passes.n], logs[passes.n :] - math.log(self.mass / passes.m)
        self.prices, self.temperature = _first_prices(passes)
        heavy = (supplies > demands.min() // _TALL).nonzero()
        self.is_tall = len(heavy) * passes.m <= PICKS // 4 * passes.n
        self.heavy_keys = key_of(heavy if self.is_tall else heavy[:0], passes.numbers[: passes.m]).flatten()
        self.column_keys: Tensor | None = None
        # The last flow's edges, with which a graph can be balanced however few picks its heavy lines get
        self.kept = _north_west_corner(supplies, demands)
        # A misplaced row costs a pivot, so a tall problem is balanced to within a fraction of one a column.
        short, long = sorted((passes.n, passes.m))
        self.tolerance = min(_TOLERANCE, _ROWS_A_COLUMN * short / long)
        widths = math.isqrt(short), min(math.isqrt(8 * long // short), _LEAST_ROUNDS)
        self.rounds = max(_LEAST_ROUNDS, _ROUNDS_A_ROOT * max(widths))

    def _levels(self, picks: Tensor, offers: Tensor, temperature: float) -> Tensor:
        """A heavy line counts as cheaper, as if it were several copies."""
        best = self.passes.best(offers - temperature * self.column_logs[picks])[:, -1]
        return best.nan_to_num(posinf=0) + temperature * self.row_logs

    def _take_level(self) -> _Level:
        passes, hot, sharp = self.passes, self.temperature, self.temperature / _SHARPENING
        picks = passes.pick_columns(self.prices - hot * self.column_logs, hot)
        offers = passes.offers(picks, self.prices)
        if self.column_keys is None or not self.is_tall:
            self.column_keys = passes.pick_rows(self._levels(picks, offers, hot), hot)
        wanted = torch.cat([self.column_keys, self.kept])
        keys = torch.cat([passes.keys(picks).flatten(), self.heavy_keys, wanted]).unique()
        _, rows, columns, costs = passes.graph(keys)
        levels, prices = self._levels(picks, offers, sharp), self.prices - sharp * self.column_logs
        exponents = (levels[rows] - costs - prices[columns]) / sharp
        # Most rows of a tall problem are soon left with one column, and their other picks only cost time.
        is_near = exponents > self.row_logs[rows] - _NO_DRAW * _SHARPENING
        near = is_near.index_fill_(0, torch.searchsorted(keys, wanted), True).nonzero()[:, 0]
        keys, rows, columns, costs, exponents = (
            part[near] for part in (keys, rows, columns, costs, exponents)
        )
        scaled = _scaled(rows, columns, exponents, passes.n, self.weights, passes.unit_rows)
        error = self.balance(scaled, self.rounds, self.tolerance * self.mass)
        (u, v), (a, b) = (part.split([passes.n, passes.m]) for part in (scaled.scalings, self.weights))
        flows, most = scaled.kernel[: len(keys)] * u[rows] * v[columns], torch.minimum(a[rows], b[columns])
        self.kept = keys[flows > _IN_USE * most]
        paid = (torch.minimum(flows, most).div_(self.mass) * costs.abs()).nansum()
        exhausted = (offers.amax(1) - offers.amin(1) > _NO_DRAW * hot).double().mean()
        figures = torch.stack([error / self.mass, paid, exhausted]).tolist()
        logs = (v / v.median()).log_()
        offers = offers.div_(sharp).sub_((logs + self.column_logs)[picks])
        return _Level(keys, picks, offers, -sharp * logs, *figures)

    def cool(self) -> Start:
        """Go on until the flow is nearly a forest's."""
        n, m, in_use, repeats, hottest = self.passes.n, self.passes.m, math.inf, 0, self.temperature
        forest_size = max(n * self.passes.per_row, m)
        for _ in range(_MAX_LEVELS):
            level = self._take_level()
            self.prices += _DAMPING * level.steps
            is_too_cold = bool(level.steps.abs().max() > _LONGEST_STEP * self.temperature)
            if (is_too_cold or not level.error < _LAG * self.tolerance) and repeats < _MAX_REPEATS:
                self.column_keys, repeats = None, repeats + 1
                self.temperature *= _COOLING if is_too_cold else 1
                continue
            if not level.error < _FAILURE:
                break
            self.temperature /= _COOLING
            if hottest > _HIDDEN * (afresh := max(4 * level.paid, _COLDEST)):
                self.prices, self.temperature, hottest, in_use = 0 * self.prices, afresh, afresh, math.inf
                continue
            is_sparse = len(self.kept) < forest_size + 1.5 * (n + m) or level.exhausted > 0.5
            is_sparse |= self.temperature < _TIED * level.paid
            if is_sparse and in_use - len(self.kept) < _SETTLED[0] * min(n, m) + _SETTLED[1] * max(n, m):
                self.prices += (1 - _DAMPING) * level.steps
                break
            in_use = len(self.kept)
        offers = level.offers + self.passes.noise(level.offers)
        columns = level.picks.gather(1, offers.topk(self.passes.per_row, largest=False).indices)
        keys = torch.cat([level.keys, self.passes.keys(columns).flatten()]).unique()
        return Start(keys, columns, self.prices)
