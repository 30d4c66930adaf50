"""Edge generation's sources on a CPU: for a stored matrix, and for points."""

import numpy as np
import torch
from torch import Tensor

from ..._core._cpu.distances import Array
from ..._core.costs import TILE_ELEMENTS, PointCosts
from ..._runtime.cpu import run_in_threads, stop_if_cancelled
from ..edges import MAX_NOISE, PICKS
from . import picks

MAX_DIRECT_DIMENSIONS = 8  # With more, a BLAS product gives the costs sooner.


def _noise(rows: int, length: int, temperature: float, seed: int) -> tuple[Array, Array]:
    """Return Gumbel-tailed noise, and where each of ``rows`` starts to read its ``length`` numbers."""
    generator = np.random.default_rng(seed)
    period = max(length, 4096)
    noise = np.log(generator.random(period)).clip(min=-MAX_NOISE) * temperature
    return np.tile(noise, 2), generator.integers(period, size=rows)


class MatrixEdges:
    """Costs that are ``factor`` times a contiguous matrix."""

    def __init__(self, matrix: Array, factor: float, threaded: bool) -> None:
        self.matrix, self.factor, self.threaded = matrix, factor, threaded

    def pick(self, turned: bool, prices: Tensor, temperature: float, seed: int, exactly: bool) -> Tensor:
        matrix, (noise, shifts) = (
            self.matrix,
            _noise(len(self.matrix), self.matrix.shape[1], temperature, seed),
        )
        found, rest = np.empty((matrix.shape[turned], PICKS), np.int32), (self.factor, prices.numpy(), noise)

        def pick_some(start: int, stop: int) -> None:
            if turned:
                picks.pick_down(matrix, start, *rest, shifts, found[start:stop])
            else:
                picks.pick_along(matrix[start:stop], *rest, shifts[start:stop], found[start:stop])

        run_in_threads(pick_some, len(found), len(prices) // 4 if self.threaded else 0, len(prices))
        return torch.from_numpy(found)

    def costs(self, rows: Tensor, columns: Tensor) -> Tensor:
        places = rows.numpy().astype(np.int64) * self.matrix.shape[1] + columns.numpy()
        return torch.from_numpy(self.matrix.take(places)).double().mul_(self.factor)


class PointEdges:
    """Costs that are ``factor`` times those of one problem's points."""

    def __init__(self, points: PointCosts, factor: float) -> None:
        self.points, self.factor = points, factor

    def pick(self, turned: bool, prices: Tensor, temperature: float, seed: int, exactly: bool) -> Tensor:
        points = self.points.turned() if turned else self.points
        x, m = points.x[0].numpy(), len(prices)
        found, (noise, shifts) = np.empty((len(x), PICKS), np.int32), _noise(len(x), m, temperature, seed)
        rest = self.factor, prices.numpy(), noise
        if x.shape[1] <= MAX_DIRECT_DIMENSIONS:
            others = points.y[0].T.contiguous().numpy(), points.power
            run_in_threads(
                lambda a, b: picks.pick_among_points(x[a:b], *others, *rest, shifts[a:b], found[a:b]),
                len(x),
                m,
            )
            return torch.from_numpy(found)
        for rows in torch.arange(len(x), device="cpu").split(points.rows_per_tile(TILE_ELEMENTS // 8)):
            stop_if_cancelled()
            first = int(rows[0])
            picks.pick_along(points.tile(rows)[0].numpy(), *rest, shifts[first:], found[first:])
        return torch.from_numpy(found)

    def costs(self, rows: Tensor, columns: Tensor) -> Tensor:
        x, y, power = self.points.x[0].numpy(), self.points.y[0].numpy(), self.points.power
        i, j, costs = rows.numpy(), columns.numpy(), np.empty(len(rows))
        run_in_threads(
            lambda a, b: picks.pair_costs(x, y, power, i[a:b], j[a:b], costs[a:b]),
            len(costs),
            x.shape[1] // 4,
        )
        return torch.from_numpy(costs).mul_(self.factor)
