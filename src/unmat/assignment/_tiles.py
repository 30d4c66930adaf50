"""Solves implicit problems by float64 tiles of their costs, on a CPU or a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.costs import TILE_ELEMENTS, PointCosts
from .._runtime import cdiv
from ._problem import MAX_WHOLE_COSTS, Masks, Scaling, Shape, Solver, join_results, solve_parts
from ._result import Assignment


def solve_in_tiles(
    prepare: Callable[[Shape, torch.dtype, torch.device, Scaling], Solver],
    solve_points: Callable[[PointCosts, Scaling], Assignment],
    most_held: Callable[[torch.device], int],
    q: Tensor, k: Tensor, metric: str, masks: Masks, scaling: Scaling,
) -> Tensor:  # fmt: skip
    """Problems are stored, several to a tile. ``solve_points`` takes a large one, short side first.

    ``most_held`` counts the costs that a device may hold so as to solve more problems at once.
    """
    (batch, n, _), m, held = q.shape, k.shape[1], most_held(q.device)

    def solve_one(x: Tensor, y: Tensor) -> Assignment:
        return solve_points(PointCosts.from_vectors(x[None], y[None], metric), scaling)

    if n * m > MAX_WHOLE_COSTS and (batch == 1 or 2 * n * m > held):
        if batch == 1 and n <= m and all(mask is None for mask in masks):
            return solve_one(q[0], k[0])._packed
        return solve_parts(
            (batch, n, m), *masks, q.device, lambda ps: (solve_one(*p.points(q, k)) for p in ps)
        )
    step, pieces = cdiv(batch, cdiv(batch, max(TILE_ELEMENTS, held) // (n * m))), []
    for some in (slice(first, first + step) for first in range(0, batch, step)):
        rows, cols = (None if mask is None else mask[some].contiguous() for mask in masks)
        tile = PointCosts.from_vectors(q[some], k[some], metric, rows, cols).tile()
        pieces.append(prepare((len(tile), n, m), tile.dtype, q.device, scaling)(tile, rows, cols))
    return join_results(pieces, n, m)
