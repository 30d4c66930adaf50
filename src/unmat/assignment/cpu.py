"""Runs the CPU's solvers, with threads over the batch. Private."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from .._core.costs import TILE_ELEMENTS, PointCosts
from .._core.cpu import Array
from .._runtime.cpu import run_in_threads
from ._cpu_lists import ListSolver
from ._cpu_paths import find_levels, match_rows, solve_batch
from ._problem import Part, Scaling, failure, solve_parts, success
from ._result import Assignment, Status, packed_size

# Up to this many rows, plain augmenting paths finish before candidate lists repay their set-up.
MAX_PATH_ROWS = 1280
# Ordinary costs need fewer passes than this to make their lists.
PASSES_BEFORE_RACE = 6
_STEPS_PER_LISTING = 3  # of a search, in the time that it takes to list one row

_NO_MASK = np.empty((0, 0), np.bool_)


def _as_array(cost: Tensor) -> Array:
    """Return the same values in one of the two forms that the solvers are compiled for."""
    if cost.dtype not in (torch.float32, torch.float64):
        cost = cost.to(torch.float32 if cost.element_size() <= 2 else torch.float64)
    return cost.contiguous().numpy()


def solve(cost: Tensor, row_mask: Tensor | None, col_mask: Tensor | None, scaling: Scaling) -> Tensor:
    """Return the packed result for ``cost`` [B, N, M]."""
    batch, n, m = cost.shape
    if min(n, m) > MAX_PATH_ROWS:
        return solve_parts(
            (batch, n, m), row_mask, col_mask, cost.device, lambda p: _solve_large(cost, p, scaling)
        )
    rows = _NO_MASK if row_mask is None else row_mask.contiguous().numpy()
    cols = _NO_MASK if col_mask is None else col_mask.contiguous().numpy()
    return torch.from_numpy(solve_by_paths(_as_array(cost), scaling, rows, cols))


def solve_by_paths(costs: Array, scaling: Scaling, rows: Array = _NO_MASK, cols: Array = _NO_MASK) -> Array:
    """Return the packed result for contiguous float32 or float64 ``costs`` [B, N, M]."""
    (batch, n, m), (factor, limit, _, magnitude) = costs.shape, scaling
    packed = np.empty(packed_size(batch, n, m), np.int64)
    run_in_threads(
        lambda a, b: solve_batch(costs, rows, cols, factor, limit, magnitude, packed, a, b), batch, n * m
    )
    return packed


def _solve_large(cost: Tensor, parts: list[Part], scaling: Scaling) -> list[Assignment]:
    results = {}

    def solve_some(start: int, stop: int) -> None:
        for index in range(start, stop):
            results[index] = _Race(_as_array(parts[index].costs(cost)), scaling).solve(
                threaded=len(parts) == 1
            )

    run_in_threads(solve_some, len(parts), cost.shape[1] * cost.shape[2])
    return [results[index] for index in range(len(parts))]


class _Race:
    """Solves by candidate lists and, if they need many passes, by paths too, in equal turns.

    Some structured costs (triangular, infeasible, mostly at a limit) keep the lists busy but are easy
    for paths, and others the reverse. A race takes at most about twice as long as the better one.
    """

    class Won(Exception):
        """The paths finished first."""

    def __init__(self, matrix: Array, scaling: Scaling) -> None:
        self.matrix, self.scaling, (n, m) = matrix, scaling, matrix.shape
        self.columns, self.levels, self.prices = np.full(n, -1), np.empty(0), np.zeros(m)
        self.credit = -PASSES_BEFORE_RACE * n * _STEPS_PER_LISTING

    def _tiles(self, rows: Array) -> Iterator[tuple[Array, Array, Array]]:
        yield rows, self.matrix, rows
        self.credit += len(rows) * _STEPS_PER_LISTING
        if self.credit <= 0:
            return
        factor, limit, _, magnitude = self.scaling
        if len(self.levels) == 0:
            self.levels = np.empty(len(self.columns))
            find_levels(self.matrix, factor, limit, magnitude, self.levels)
        steps = match_rows(
            self.matrix, factor, limit, self.columns, self.levels, self.prices, float(self.credit)
        )
        self.credit -= steps
        if steps < 0 or (self.columns >= 0).all():
            raise self.Won

    def solve(self, threaded: bool) -> Assignment:
        n, m = self.matrix.shape
        try:
            return ListSolver(n, m, self._tiles, self.scaling, threaded).solve()
        except self.Won:
            if (self.columns < 0).any():
                return failure(Status.INFEASIBLE, n, m, torch.device("cpu"))
            stored = self.matrix[np.arange(n), self.columns].astype(np.float64)
            paid = np.minimum(stored * self.scaling.factor, self.scaling.limit)
            columns, costs, levels, prices = map(
                torch.from_numpy, (self.columns, paid, self.levels, self.prices)
            )
            return success(columns, costs, levels, prices, self.scaling)


def solve_points(points: PointCosts, scaling: Scaling) -> Assignment:
    """Solve one problem that has no more rows than columns, a tile of its costs at a time."""
    n, m = points.x.shape[1], points.y.shape[1]
    step = points.rows_per_tile(TILE_ELEMENTS // 8)  # Smaller tiles stay in the cache between their passes.

    def tiles(rows: Array) -> Iterator[tuple[Array, Array, Array]]:
        for first in range(0, len(rows), step):
            some = rows[first : first + step]
            yield some, points.tile("cpu", torch.from_numpy(some))[0].numpy(), np.arange(len(some))

    return ListSolver(n, m, tiles, scaling, threaded=True).solve()
