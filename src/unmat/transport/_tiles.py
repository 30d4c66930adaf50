"""A problem's costs in float64 tiles of whole lines, from a stored matrix or from points."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.costs import TILE_ELEMENTS, squared_distances
from .._runtime import choose_implementation
from ._points import Points
from ._problem import ROWS, Problem, Settings

CPU_TILE_ELEMENTS = 1 << 18  # 2 MiB, which stays in a core's cache between operations
MAX_KEPT_COSTS = 1 << 25  # 256 MiB: what a loop keeps of a larger matrix, so that its time has no step
MIN_LINES = 16  # of a tile, for a product of some depth to pay for reading the other side
# A cost's error counts against ε and not against the total, so a distance may lose only 10 bits.
_CANCELLATION = 2.0**-10
_UNSEEN_ERROR = 2.0**-36  # of a plan's entries

Window = tuple[slice, slice]  # some problems, and some of their lines


class Tile(NamedTuple):
    """Costs [problems, lines, length] that the receiver may overwrite."""

    window: Window
    costs: Tensor


class Tiles:
    """The costs that are minimised. A pair with a line that takes no part costs +inf."""

    def __init__(self, problem: Problem, settings: Settings) -> None:
        self.problem, self.live = problem, problem.live()
        if self.live is not None and problem.first.is_cpu and all(side.all() for side in self.live):
            self.live = None  # Masking takes a third of a CPU's time.
        self.points = None if problem.second is None else Points.of(problem, settings)
        self.settings = settings
        # The difference of two costs that changes a plan of mass 1
        resolution = min(settings.epsilons) / (max(*problem.shape[1:], 1) if settings.quadratic else 1)
        self.resolution = resolution if problem.scales is None else resolution * problem.scales[:, None]

    @functools.cached_property
    def norms(self) -> Tensor:
        """The points' squared lengths."""
        assert self.points is not None
        return self.points.norms()

    @functools.cached_property
    def _offsets(self) -> Tensor:
        assert self.points is not None
        return self.points.offsets()

    @functools.cached_property
    def _may_cancel(self) -> bool:
        """Whether a product's rounding could show in the plan. A GPU is not asked, and always takes care."""
        if self.settings.metric != "sqeuclidean":
            return self.settings.metric == "euclidean"
        if choose_implementation(self.settings.backend, self.problem.first.device) != "cpu":
            return True
        error = min(_UNSEEN_ERROR, (self.settings.tolerance or 1) / 8)
        b = self.problem.b
        mass = b.sum(1, keepdim=True) if self.settings.quadratic and b is not None else 1
        return not (self.norms * 2.0**-52 <= error * self.resolution * mass).all()

    def windows(self, side: int) -> Iterator[Window]:
        """Cover the lines of ``side``."""
        batch, *counts = self.problem.shape
        if 0 in counts:
            return
        count, length = counts[side], counts[1 - side]
        most = CPU_TILE_ELEMENTS if self.problem.first.is_cpu else TILE_ELEMENTS
        lines = min(count, max(MIN_LINES, most // length))
        problems = max(1, most // (lines * length))
        for problem in range(0, batch, problems):
            for line in range(0, count, lines):
                yield slice(problem, problem + problems), slice(line, line + lines)

    def split_windows(self) -> tuple[list[Window], list[Window]]:
        """Return the windows of rows that a loop may keep, and the others."""
        (batch, n, m), windows = self.problem.shape, list(self.windows(ROWS))
        sizes = (len(range(batch)[problems]) * len(range(n)[rows]) * m for problems, rows in windows)
        count = sum(total <= MAX_KEPT_COSTS for total in itertools.accumulate(sizes))
        return windows[:count], windows[count:]

    def costs(self, side: int, window: Window = (slice(None), slice(None))) -> Tensor:
        """Return a fresh tile, by default of everything."""
        problems = window[0]
        if self.points is None:
            stored = self.problem.first if side == ROWS else self.problem.first.mT
            tile = stored[window].to(torch.float64, memory_format=torch.contiguous_format, copy=True)
        elif self._may_cancel:
            vectors, norms = self.points.split(self.points.vectors), self.points.split(self.norms)
            parts = (
                vectors[side][window],
                vectors[1 - side][problems],
                norms[side][window],
                norms[1 - side][problems],
            )
            tile = squared_distances(parts, _CANCELLATION, self.settings.backend)
            tile = tile.sqrt_() if self.settings.metric == "euclidean" else tile
            tile = tile.neg_() if self.settings.maximize else tile
        else:
            vectors, offsets = self.points.split(self.points.vectors), self.points.split(self._offsets)
            tile = offsets[side][window][:, :, None] + offsets[1 - side][problems, None]
            tile.baddbmm_(vectors[side][window], vectors[1 - side][problems].mT, alpha=self.points.factor)
        if self.live is not None:
            tile.masked_fill_(~self.live[side][window][:, :, None], math.inf)
            tile.masked_fill_(~self.live[1 - side][problems, None], math.inf)
        return tile

    def over(self, side: int, windows: Iterable[Window] | None = None) -> Iterator[Tile]:
        """Yield the tiles of some windows, by default of all the lines of ``side``."""
        for window in self.windows(side) if windows is None else windows:
            yield Tile(window, self.costs(side, window))


def over_tile(epsilon: float | Tensor, window: Window) -> float | Tensor:
    """Return a number for all problems, or one for each [B, 1], as it broadcasts over a tile."""
    return epsilon[window[0], :, None] if isinstance(epsilon, Tensor) else epsilon


def exponentiate_(values: Tensor, epsilon: float | Tensor) -> Tensor:
    """Turn each line of ``values`` into ``exp((values − top) / ε)``, and return the greatest values."""
    top = values.amax(2, keepdim=True).clamp_(min=torch.finfo(values.dtype).min)
    # Denormal results are many times slower on a CPU, here and in whatever uses them.
    torch.threshold_(values.sub_(top).mul_(math.log2(math.e) / epsilon), -900, -math.inf).exp2_()
    return top[:, :, 0]
