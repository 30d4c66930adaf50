"""The network simplex method as textbooks have it: each pivot finds all the potentials, and the best edge."""

import math

import torch
from torch import Tensor

from .network import DUST_BITS, ROUNDING, Forest, Network


def optimise(network: Network, forest: Forest, reaches: Tensor, budget: int) -> Tensor:
    """Solve a batch that has all its pairs, in place."""
    optimal = []
    for at, reach in enumerate(reaches.tolist()):
        simplex = _Simplex(network, forest, at)
        optimal.append(simplex.solve(reach, budget))
        for part, values in zip(forest, simplex.arrays(), strict=True):
            part[at] = part.new_tensor(values)
    return reaches.new_tensor(optimal, dtype=torch.bool)


class _Simplex:
    def __init__(self, network: Network, forest: Forest, at: int) -> None:
        self.n, self.m, self.unit_rows = network.n, network.m, network.unit_rows
        self.costs, self.demands = network.costs[at].cpu(), network.demands[at].tolist()
        self.parents, self.edges, self.flows, self.potentials, self.full = (
            part[at].tolist() for part in forest
        )

    def arrays(self) -> tuple[list[float], ...]:
        return self.parents, self.edges, self.flows, self.potentials, self.full

    def _path(self, node: int) -> list[int]:
        path = [node]
        while self.parents[path[-1]] >= 0:
            path.append(self.parents[path[-1]])
        return path

    def _price(self) -> tuple[Tensor, Tensor, Tensor]:
        """Set the potentials. Returns each edge's gain, its rounding, and whether it leaves an excess."""
        paths, costs = [self._path(node) for node in range(self.n + self.m)], self.costs.tolist()
        for node, parent, *_ in sorted((path for path in paths if len(path) > 1), key=len):
            cost = costs[self.edges[node]]
            self.potentials[node] = self.potentials[parent] + (cost if node < self.n else -cost)
        levels, prices = self.costs.new_tensor(self.potentials).split([self.n, self.m])
        rows, columns = self.costs.new_tensor([self.flows[path[-1]] > 0 for path in paths]).split(
            [self.n, self.m]
        )
        signs = 1 - 2 * self.costs.new_tensor(self.full or 0)
        gains = ((levels[:, None] - prices).flatten() - self.costs) * signs
        is_exit = (rows[:, None] - columns).flatten() * signs > 0
        return gains, ROUNDING * (levels.abs()[:, None] + prices.abs()).flatten(), is_exit

    def solve(self, reach: float, budget: int) -> bool:
        for _ in range(budget):
            gains, roundings, is_exit = self._price()
            if (gains > roundings).any():
                self._pivot(int(gains.masked_fill(gains <= roundings, 0).argmax()))
                continue
            roots = [node for node, parent in enumerate(self.parents) if parent < 0]
            is_short = any(
                -self.flows[j] > self.demands[j - self.n] >> DUST_BITS for j in roots if j >= self.n
            )
            least = float((roundings - gains).masked_fill(~is_exit, math.inf).min())
            if not is_short or least == math.inf:
                return True
            reach = max(8 * reach, 4 * least, 2.0**-1022)
            for root in roots:
                self.potentials[root] += reach * (self.flows[root] > 0)
        return False

    def _room(self, node: int, push: int) -> float:
        """Return how far the flow up from ``node`` can change in this direction."""
        flow, parent = self.flows[node], self.parents[node]
        if (flow > 0) == (push < 0):
            return abs(flow)
        return 1 - abs(flow) if 0 <= min(node, parent) < self.unit_rows else math.inf

    def _pivot(self, edge: int) -> None:
        row, column = edge // self.m, self.n + edge % self.m
        was_full = row < self.unit_rows and self.full[edge]
        near, far = (column, row) if was_full else (row, column)
        down, up = self._path(near), self._path(far)
        while down and up and down[-1] == up[-1]:
            del down[-1], up[-1]
        cycle = [(node, -1) for node in reversed(down)] + [(near, 0)] + [(node, 1) for node in up]
        own_room = 1 if row < self.unit_rows else math.inf
        rooms = [self._room(node, push) if push else own_room for node, push in cycle]
        amount, (leaving, side) = min(rooms), cycle[rooms.index(min(rooms))]
        for node, push in cycle:
            self.flows[node] += push * amount
        if self.unit_rows:
            self.full[edge] = not side and not was_full
            if side and self.parents[leaving] >= 0:
                self.full[self.edges[leaving]] = self.flows[leaving] != 0
        if not side:
            return
        stem, parent = (down, far) if side < 0 else (up, near)
        flow = (1 - amount if was_full else amount) * (1 if stem[0] == row else -1)
        for node in stem[: stem.index(leaving) + 1]:
            handed_on = node, self.edges[node], -self.flows[node]
            self.parents[node], self.edges[node], self.flows[node] = parent, edge, flow
            parent, edge, flow = handed_on
