"""Edge generation: the simplex solves a sparse graph, and a pass over the costs proves it or adds to it."""

import math

import torch
from torch import Tensor

from ._backend import FlowBackend
from .edges import MAX_NOISE, PICKS
from .network import DUST_BITS, ROUNDING, Network, first_forest
from .passes import Passes
from .result import ACCEPTABLE, NEGLIGIBLE, PIVOTS_A_NODE, Flow, flow_of, magnitude_of
from .smoothing import Smoothing

_REACH = 4  # temperatures
_MAX_KEPT = 4 * PICKS  # edges a node. Past them, only those that would pivot are added.


class Generation:
    """A solve on its way. Every supply and demand is positive."""

    def __init__(self, backend: FlowBackend, passes: Passes, supplies: Tensor, demands: Tensor) -> None:
        self.backend, self.passes, self.demands = backend, passes, demands[None]
        smoothing = Smoothing(passes, supplies, demands, backend.balance)
        start = smoothing.cool()
        self.temperature, self.heavy_keys = (
            smoothing.temperature,
            smoothing.heavy_keys if smoothing.is_tall else None,
        )
        chosen = torch.searchsorted(start.keys, passes.keys(start.columns))
        self._set_edges(start.keys)
        self.forest = first_forest(self.network, chosen[None], supplies[None], start.prices[None])

    def _set_edges(self, keys: Tensor) -> None:
        self.keys, (_, rows, columns, costs) = keys, self.passes.graph(keys)
        n, m = self.passes.n, self.passes.m
        self.network = Network(n, m, costs[None], rows, columns, self.demands, self.passes.unit_rows)

    def _add_edges(self, keys: Tensor) -> bool:
        """Returns whether any was new. A tall problem takes only the best, since pivots search all edges."""
        old, forest, (short, long) = self.keys, self.forest, sorted((self.passes.n, self.passes.m))
        if not len(keys := keys[old[torch.searchsorted(old, keys).clamp_(max=len(old) - 1)] != keys]):
            return False
        if len(keys) > (most := 2 * PICKS * short + long):
            keys = keys[self._gains(keys).argsort(descending=True, stable=True)[:most]]
        self._set_edges(keys := torch.cat([old, keys]).unique())
        places, full = torch.searchsorted(keys, old), forest.full
        if self.passes.unit_rows:
            full = full.new_zeros(1, len(keys)).index_copy_(1, places, full)
        self.forest = forest._replace(edges=places[forest.edges].int(), full=full)
        return True

    def _with_columns_own(
        self, picks: Tensor, levels: Tensor, temperature: float, exactly: bool = False
    ) -> Tensor:
        """Return the keys of the rows' picks and the columns'. A tall problem needs only its heavy rows'."""
        if (more := self.heavy_keys) is None:
            more = self.passes.pick_rows(levels, temperature, exactly)
        return torch.cat([self.passes.keys(picks).flatten(), more])

    def _open_exits(self) -> bool:
        """Add edges that lead out of the trees with an excess. Returns whether there were any."""
        (parents, _, flows, potentials, _), passes, n = self.forest, self.passes, self.passes.n
        if not ((parents[:, n:] < 0) & (-flows[:, n:] > self.demands >> DUST_BITS)).any():
            return False
        roots = torch.where(parents[0] < 0, torch.arange(n + passes.m, device=passes.device), parents[0])
        for _ in range((n + passes.m).bit_length()):
            roots = roots[roots]
        in_excess = flows[0, roots] > 0
        prices = potentials[0, n:].masked_fill(in_excess[n:], math.inf)
        levels = potentials[0, :n].masked_fill(~in_excess[:n], -math.inf)
        keys = self._with_columns_own(passes.pick_columns(prices, self.temperature), levels, self.temperature)
        keys = keys[in_excess[keys >> 32] & ~in_excess[n + keys.int()]]
        return bool(len(keys)) and self._add_edges(keys[self._costs(keys) < math.inf])

    def _costs(self, keys: Tensor) -> Tensor:
        return self.passes.costs((keys >> 32).int(), keys.int())

    def _gains(self, keys: Tensor) -> Tensor:
        """Return what each edge would save a unit, less the rounding."""
        levels, prices = self.forest.potentials[0].split([self.passes.n, self.passes.m])
        levels, prices = levels[keys >> 32], prices[keys.int()]
        return levels - (self._costs(keys) + prices) - ROUNDING * (levels.abs() + prices.abs())

    def _allowance(self) -> float:
        """Return a share of the gap: one is for noise, which gives copies different picks; two for pivots."""
        return NEGLIGIBLE / 4 * float(magnitude_of(self.network, self.forest))

    def solve(self) -> Flow:
        passes, n, m, may_anchor = self.passes, self.passes.n, self.passes.m, True
        reaches, noise = self.network.costs.new_full((1,), _REACH * self.temperature), self._allowance()
        while True:
            network = self.network._replace(least_gain=noise)
            is_optimal = self.backend.optimise(network, self.forest, reaches, PIVOTS_A_NODE * (n + m))
            noise = self._allowance()
            if is_optimal and (self._open_exits() or network.least_gain > 1.5 * noise):
                continue
            levels, prices = self.forest.potentials[0].split([n, m])
            picks = passes.pick_columns(prices, noise / MAX_NOISE, exactly=True)
            best = passes.best(passes.offers(picks, prices)) - noise
            flow = flow_of(self.network, self.forest, best[None], is_optimal)
            if not is_optimal or flow.gap <= NEGLIGIBLE * flow.magnitude:
                return flow
            keys = self._with_columns_own(picks, levels, noise / MAX_NOISE, exactly=True)
            violated = keys[self._gains(keys) > network.least_gain]
            if not torch.isin(violated, self.keys).all():
                self._add_edges(keys if len(self.keys) < _MAX_KEPT * (n + m) else violated)
            elif may_anchor and flow.gap > ACCEPTABLE * flow.magnitude > 0:
                self.forest.potentials.zero_()  # The roots' prices are arbitrary, and may hide the costs.
                may_anchor = False
            else:
                return flow
