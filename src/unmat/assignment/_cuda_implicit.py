"""The host's loop around the candidate-list kernels, for costs that are never stored."""

import math

import torch
from torch import Tensor

from .._core import progress
from .._core.costs import TILE_ELEMENTS, PointCosts
from .._runtime import launch
from . import _cuda_tasks as tasks
from ._cuda_screen import MAX_ROWS, Screen
from ._problem import Scaling, failure
from ._result import Assignment, Status, packed_size

_DONE = 7  # the last Stage of kernels/market.cuh
_PROGRESS_WORDS = 64  # room for its Progress

# For fewer costs than this, a float64 tile is quicker than a screening and its extra launches.
MIN_SCREENED_COSTS = 1 << 25


def solve_points(points: PointCosts, scaling: Scaling) -> Assignment:
    """Solve one problem that has no more rows than columns."""
    if not bool(points.x_norms.isfinite().all() & points.y_norms.isfinite().all()):
        return failure(Status.INVALID, points.x.shape[1], points.y.shape[1], points.x.device)
    return _ImplicitSolver(points, scaling).solve()


class _ImplicitSolver:
    def __init__(self, points: PointCosts, scaling: Scaling) -> None:
        self.points, self.device = points, points.x.device
        self.n, self.m = n, m = points.x.shape[1], points.y.shape[1]
        self.packed = self._empty(packed_size(1, n, m), torch.int64)
        self.workspace = self._empty(tasks.list_state_bytes(n, m), torch.uint8)
        self.quote, self.queue = self._empty(m, torch.float64), self._empty(n, torch.int32)
        self.mailbox = self._empty(tasks.MAILBOX_WORDS, torch.int64)
        self.progress = self._empty(_PROGRESS_WORDS, torch.int32).zero_()
        self.team = min(launch.device_limits(self.device).multiprocessors, tasks.MAX_TEAM, -(-n // 64))
        self.task = tasks.Task._make((0, 0, m, 1, 0, 0, self.packed.data_ptr(), 1, n, m, *scaling, 0))
        # Screening knows nothing of a limit, and its error bound needs numbers in a sane range.
        self.screen = None
        if scaling.limit == math.inf and points.x.shape[2] > 0:
            screen = Screen(points, scaling.factor)
            self.screen = screen if 1e-250 < float(screen.unit) < 1e250 else None

    def _empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def _fields(self, rows: Tensor, tile: int = 0) -> tuple[int | float, ...]:
        team = tasks.Team(self.workspace.data_ptr(), 0, self.team, self.mailbox.data_ptr())
        pause = tasks.Pause(self.progress.data_ptr(), self.quote.data_ptr(), rows.data_ptr())
        return (*self.task._replace(cost=tile), *team, *pause)

    def solve(self) -> Assignment:
        while True:
            self.mailbox.zero_()
            fields = self._fields(self.queue)
            tasks.ADVANCE_LISTS.launch(
                self.device,
                self.team,
                tasks.MAX_LIST_THREADS,
                tasks.LIST_KERNEL_BYTES,
                fields,
                cooperative=True,
            )
            stage, queued, unmatched = self.progress[:3].tolist()
            if stage == _DONE:
                return Assignment(self.packed, (1,), self.n, self.m)
            progress.report(self.n - unmatched, self.n)
            # Sorted, rows fall in the same tiles on every run, and so get the same roundings.
            rows = self.queue[:queued].sort().values
            if self.screen is not None and queued * self.m >= MIN_SCREENED_COSTS:
                rows = self._relist_by_screening(self.screen, rows)
            self._relist_exactly(rows)

    def _relist_by_screening(self, screen: Screen, rows: Tensor) -> Tensor:
        """Returns the rows whose near-ties are too close for it."""
        x, y, _, _, is_distance = self.points
        offset, error = screen.set_prices(self.quote)
        unsure = self._empty(len(rows), torch.bool)
        for some, flags in zip(rows.split(MAX_ROWS), unsure.split(MAX_ROWS), strict=True):
            values, columns, runner_up = screen(some)
            arrays = (values, columns, screen.unit, offset, runner_up, error, flags)
            sizes = (x.shape[2], is_distance, *values.shape)
            extra = tasks.Screen._make((x.data_ptr(), y.data_ptr(), *sizes, *(a.data_ptr() for a in arrays)))
            tasks.RELIST_FROM_SCREEN.launch(
                self.device, -(-len(some) // 4), 128, 0, (*self._fields(some), *extra)
            )
        return rows[unsure]

    def _relist_exactly(self, rows: Tensor) -> None:
        step, threads = self.points.rows_per_tile(TILE_ELEMENTS), 512 if self.m > 2048 else 64
        for first in range(0, len(rows), step):
            some = rows[first : first + step]
            tile = self.points.tile("cuda", some)
            fields = self._fields(some, tile.data_ptr())
            tasks.RELIST_FROM_TILE.launch(self.device, len(some), threads, tasks.GROUP_BYTES, fields)
