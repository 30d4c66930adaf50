"""Solves implicit problems by float64 tiles of their costs, on a CPU or a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.costs import TILE_ELEMENTS, PointCosts
from ._problem import MAX_WHOLE_COSTS, Masks, Scaling, Shape, Solver, join_results, solve_parts
from ._result import Assignment


def solve_in_tiles(
    prepare: Callable[[Shape, torch.dtype, torch.device, Scaling], Solver],
    solve_points: Callable[[PointCosts, Scaling], Assignment],
    q: Tensor, k: Tensor, metric: str, masks: Masks, scaling: Scaling,
) -> Tensor:  # fmt: skip
    """Small problems are stored, several to a tile. ``solve_points`` takes a large one, short side first."""
    (batch, n, _), m = q.shape, k.shape[1]

    def solve_one(x: Tensor, y: Tensor) -> Assignment:
        return solve_points(PointCosts.from_vectors(x[None], y[None], metric), scaling)

    if n * m > MAX_WHOLE_COSTS:
        return solve_parts(
            (batch, n, m), *masks, q.device, lambda ps: (solve_one(*p.points(q, k)) for p in ps)
        )
    step, pieces = TILE_ELEMENTS // (n * m), []
    for some in (slice(first, first + step) for first in range(0, batch, step)):
        rows, cols = (None if mask is None else mask[some].contiguous() for mask in masks)
        tile = PointCosts.from_vectors(q[some], k[some], metric, rows, cols).tile()
        pieces.append(prepare((len(tile), n, m), tile.dtype, q.device, scaling)(tile, rows, cols))
    return join_results(pieces, n, m)
