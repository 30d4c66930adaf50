"""Assignment on a CPU, with threads over the batch."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..._core._cpu.distances import Array
from ..._core.costs import TILE_ELEMENTS, PointCosts
from ..._flow._cpu.sources import MAX_DIRECT_DIMENSIONS, PointEdges
from ..._runtime.cpu import run_in_threads
from .._problem import Part, Scaling, Shape, Solver, solve_parts
from .._result import Assignment, packed_size
from .._tiles import TileSolver
from .lists import ListSolver
from .paths import solve_batch
from .race import PASSES_BEFORE_EDGES, Race

# Up to this many rows, plain augmenting paths finish before candidate lists repay their set-up.
MAX_PATH_ROWS = 1280
MAX_HELD_COSTS = 1 << 27  # 1 GiB: long vectors' costs are read far sooner than they are made again
PASSES_IN_FEW_DIMENSIONS = 1.25  # for lists, of which one takes as long as three of edge generation

_NO_MASK = np.empty((0, 0), np.bool_)


def _as_array(cost: Tensor) -> Array:
    """Return the same values in one of the two forms that the solvers are compiled for."""
    if cost.dtype not in (torch.float32, torch.float64):
        cost = cost.to(torch.float32 if cost.element_size() <= 2 else torch.float64)
    return cost.contiguous().numpy()


def prepare(shape: Shape, dtype: torch.dtype, device: torch.device, scaling: Scaling) -> Solver:
    return functools.partial(solve, scaling=scaling)


def solve(cost: Tensor, row_mask: Tensor | None, col_mask: Tensor | None, scaling: Scaling) -> Tensor:
    """Return the packed result for ``cost`` [B, N, M]."""
    batch, n, m = cost.shape
    if min(n, m) > MAX_PATH_ROWS:
        return solve_parts(
            (batch, n, m), row_mask, col_mask, cost.device, lambda p: _solve_large(cost, p, scaling)
        )
    rows = _NO_MASK if row_mask is None else row_mask.numpy()
    cols = _NO_MASK if col_mask is None else col_mask.numpy()
    return torch.from_numpy(solve_by_paths(_as_array(cost), scaling, rows, cols))


def solve_by_paths(costs: Array, scaling: Scaling, rows: Array = _NO_MASK, cols: Array = _NO_MASK) -> Array:
    """Return the packed result for contiguous float32 or float64 ``costs`` [B, N, M]."""
    (batch, n, m), (factor, limit, _, magnitude) = costs.shape, scaling
    packed = np.empty(packed_size(batch, n, m), np.int64)
    run_in_threads(
        lambda a, b: solve_batch(costs, rows, cols, factor, limit, magnitude, packed, a, b),
        batch,
        n * m,
        worst_per_item=n * m * min(n, m) // 4,
    )
    return packed


def _solve_large(cost: Tensor, parts: list[Part], scaling: Scaling) -> list[Assignment]:
    results = {}

    def solve_some(start: int, stop: int) -> None:
        for index in range(start, stop):
            results[index] = Race(_as_array(parts[index].costs(cost)), scaling).solve(
                threaded=len(parts) == 1
            )

    if len(parts) == 1:  # It has threads of its own, and reports its progress from this one.
        solve_some(0, 1)
    else:
        _, n, m = cost.shape
        run_in_threads(solve_some, len(parts), n * m, n * m * min(n, m) // 4)
    return [results[index] for index in range(len(parts))]


def solve_points(points: PointCosts, scaling: Scaling) -> Assignment:
    """Solve one problem that has no more rows than columns."""
    (_, n, dimensions), m = points.x.shape, points.y.shape[1]
    if dimensions > MAX_DIRECT_DIMENSIONS and n * m <= MAX_HELD_COSTS:
        return Race(points.tile()[0].numpy(), scaling).solve(threaded=True)
    step = points.rows_per_tile(TILE_ELEMENTS // 8)  # Smaller tiles stay in the cache between their passes.

    def tiles(rows: Array) -> Iterator[tuple[Array, Array, Array]]:
        for first in range(0, len(rows), step):
            some = rows[first : first + step]
            yield some, points.tile(torch.from_numpy(some))[0].numpy(), np.arange(len(some))

    passes = PASSES_BEFORE_EDGES if dimensions > MAX_DIRECT_DIMENSIONS else PASSES_IN_FEW_DIMENSIONS
    return ListSolver(n, m, tiles, PointEdges(points, scaling.factor), passes, scaling, threaded=True).solve()


solve_implicit = TileSolver(prepare, solve_points).solve
prepare_waiting = prepare
