"""The host's loop around the candidate-list kernels, for costs that are never stored."""

import math

import torch
from torch import Tensor

from ..._core import progress
from ..._core._cuda.groups import GROUP_BYTES, MAILBOX_WORDS, MAX_TEAM
from ..._core.costs import TILE_ELEMENTS, PointCosts
from ..._flow._cuda.screen import MAX_ROWS, Screen, screen_of
from ..._runtime import Kernel, cdiv, gpu, kernel_variants
from ..._runtime.launch import load_meanwhile
from .._problem import Scaling
from .._result import Assignment, packed_size
from . import lists
from .problem import problem_fields, solver_kernel

# For fewer costs than this, a float64 tile is quicker than a screening and its extra launches.
MIN_SCREENED_COSTS = 1 << 25
_MAX_FLOODS = 4  # trips that list over half the rows. Gaussian points take three or four.


@kernel_variants([("advance_lists",), ("relist_from_tile",), ("relist_from_screen",)])
def kernel(name: str) -> Kernel:
    """The solver and the makers of its lists are modules of their own, which can compile side by side."""
    return solver_kernel(__file__, name, torch.float64, ADVANCES=name == "advance_lists")


class ImplicitLists:
    """Solves one problem that has no more rows than columns."""

    def __init__(self, points: PointCosts, scaling: Scaling) -> None:
        self.points, self.device = points, points.x.device
        self.n, self.m = n, m = points.x.shape[1], points.y.shape[1]
        self.packed = self._empty(packed_size(1, n, m), torch.int64)
        self.workspace = self._empty(lists.state_bytes(n, m), torch.uint8)
        self.quote, self.queue = self._empty(m, torch.float64), self._empty(n, torch.int32)
        self.mailbox, self.source = self._empty(MAILBOX_WORDS, torch.int64), kernel("advance_lists").constants
        self.progress = self._empty(self.source.PROGRESS_BYTES // 4, torch.int32).zero_()
        self.team = min(gpu.limits(self.device).multiprocessors, MAX_TEAM, cdiv(n, 64))
        self.fields = dict(
            problem_fields((1, n, m), scaling, 0), cost=0, batch_stride=0, row_stride=m, col_stride=1,
            result=self.packed.data_ptr(), workspace=self.workspace.data_ptr(), workspace_stride=0,
            team_blocks=self.team, mailboxes=self.mailbox.data_ptr(),
            progress=self.progress.data_ptr(), quote=self.quote.data_ptr(),
        )  # fmt: skip
        shape, self.is_done, self.queued = (self.team, lists.MAX_THREADS, lists.FIXED_BYTES), False, 0
        self.run_solver = kernel("advance_lists").bind(self.device, *shape, cooperative=True, **self.fields)
        loading = load_meanwhile(self.device, kernel("advance_lists"), kernel("relist_from_tile"))
        self.screen = screen_of(points, scaling.factor)
        self.screens_lists = scaling.limit == math.inf  # Their bounds would know nothing of a limit.
        if loading and self.screen is not None and n * m >= MIN_SCREENED_COSTS:
            self.screen.set_prices(self.quote.zero_())
            self.screen(self.queue[:1].zero_())  # Triton compiles too.
        for load in loading:
            load.result()

    def _empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def advance(self, patience: float, pause: int) -> bool:
        """Go on while no more than so many rows are to be listed, where a trip counts as at least ``pause``,
        and unless most rows keep needing new lists. Returns whether the problem was solved.
        """
        floods = 0
        while patience > 0 and floods <= _MAX_FLOODS:
            if self._make_trip():
                return True
            patience, floods = patience - max(self.queued, pause), floods + (2 * self.queued > self.n)
        return False

    def finish(self) -> Assignment:
        while not self.is_done:
            self._make_trip()
        return Assignment(self.packed, (1,), self.n, self.m)

    def _make_trip(self) -> bool:
        """Make the lists that the solver asked for, and run it until it asks again or is done."""
        if self.queued:
            progress.add(self.queued)
            # Sorted, rows fall in the same tiles on every run, and so get the same roundings.
            rows = self.queue[: self.queued].sort().values
            if self.screen is not None and self.screens_lists and self.queued * self.m >= MIN_SCREENED_COSTS:
                rows = self._relist_by_screening(self.screen, rows)
            self._relist_exactly(rows)
        self.mailbox.zero_()
        self.run_solver(queue=self.queue.data_ptr())
        stage, self.queued = self.progress[:2].tolist()
        self.is_done = stage == self.source.DONE
        return self.is_done

    def _relist_by_screening(self, screen: Screen, rows: Tensor) -> Tensor:
        """Returns the rows whose near-ties are too close for it."""
        x, y, _, _, power = self.points
        offset, (error, _) = screen.set_prices(self.quote)
        unsure = self._empty(len(rows), torch.bool)
        for some, flags in zip(rows.split(MAX_ROWS), unsure.split(MAX_ROWS), strict=True):
            values, columns, runner_up = screen(some)
            kernel("relist_from_screen").bind(self.device, cdiv(len(some), 4), 128, **self.fields)(
                queue=some.data_ptr(), queued=len(some), slots=values.shape[1], unsure=flags.data_ptr(),
                x=x.data_ptr(), y=y.data_ptr(), dimensions=x.shape[2], is_distance=power,
                values=values.data_ptr(), columns=columns.data_ptr(), runner_up=runner_up.data_ptr(),
                unit=screen.unit.data_ptr(), offset=offset.data_ptr(), error=error.data_ptr(),
            )  # fmt: skip
        return rows[unsure]

    def _relist_exactly(self, rows: Tensor) -> None:
        step, threads = self.points.rows_per_tile(TILE_ELEMENTS), 512 if self.m > 2048 else 64
        for first in range(0, len(rows), step):
            some = rows[first : first + step]
            tile = self.points.tile(some)
            launch = kernel("relist_from_tile").bind(
                self.device, len(some), threads, GROUP_BYTES, **self.fields
            )
            launch(cost=tile.data_ptr(), queue=some.data_ptr())
