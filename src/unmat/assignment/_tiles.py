"""Solves implicit problems by float64 tiles of their costs, on a CPU or a GPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.costs import TILE_ELEMENTS, PointCosts, whole_costs
from .._runtime import cdiv, contiguous
from ._problem import MAX_WHOLE_COSTS, Masks, Scaling, Shape, Solver, join_results, solve_parts
from ._result import Assignment


class TileSolver(NamedTuple):
    """Makes a backend's ``solve_implicit``. Problems are stored, several to a tile, unless they are large."""

    prepare: Callable[[Shape, torch.dtype, torch.device, Scaling], Solver]
    solve_points: Callable[[PointCosts, Scaling], Assignment]  # takes one large problem, short side first
    costs_of: Callable[..., Tensor] = whole_costs
    most_held: Callable[[torch.device], int] = lambda device: 0  # costs, to solve more problems at once

    def solve(self, q: Tensor, k: Tensor, metric: str, masks: Masks, scaling: Scaling) -> Tensor:
        (batch, n, _), m, held = q.shape, k.shape[1], self.most_held(q.device)

        def solve_one(x: Tensor, y: Tensor) -> Assignment:
            return self.solve_points(PointCosts.from_vectors(x[None], y[None], metric), scaling)

        if n * m > MAX_WHOLE_COSTS and (batch == 1 or 2 * n * m > held):
            if batch == 1 and n <= m and all(mask is None for mask in masks):
                return solve_one(q[0], k[0])._packed
            return solve_parts(
                (batch, n, m), *masks, q.device, lambda ps: (solve_one(*p.points(q, k)) for p in ps)
            )

        def solve_stored(q: Tensor, k: Tensor, *masks: Tensor | None) -> Tensor:
            rows, cols = map(contiguous, masks)
            tile = self.costs_of(q, k, metric, rows, cols)
            return self.prepare((len(q), n, m), tile.dtype, q.device, scaling)(tile, rows, cols)

        step = cdiv(batch, cdiv(batch, max(TILE_ELEMENTS, held) // (n * m)))
        if step == batch:
            return solve_stored(q, k, *masks)
        pieces = (
            [None if part is None else part[first : first + step] for part in (q, k, *masks)]
            for first in range(0, batch, step)
        )
        return join_results([solve_stored(*piece) for piece in pieces], n, m)  # type: ignore[arg-type]
