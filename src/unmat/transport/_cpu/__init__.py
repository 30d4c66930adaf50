"""The reference's loops on a CPU, with the costs totalled a cache-sized tile at a time."""

import math

import torch
from torch import Tensor

from .. import reference
from .._coupling import coupling
from .._points import fits_whole
from .._problem import ROWS, Problem, Settings
from .._route_reference import route
from .._shards import Shards
from .._tile_totals import SoftMaximum
from .._tiles import Tiles, exponentiate_

__all__ = ["coupling", "route", "solve", "solve_shard"]

MAX_KERNEL_ELEMENTS = 1 << 25  # 256 MiB

# A stored kernel has dropped terms below 2**-900 of their row's greatest, so a sum this far above
# that has all its digits.
_LEAST_SUM = 2.0**-800


def solve(problem: Problem, start: Tensor | None, settings: Settings) -> Tensor:
    """Solve a batch, and return the packed result."""
    if settings.quadratic:
        totals = _SlackTotals(Tiles(problem, settings), _is_whole(problem))
        return reference.dual_ascent(totals, *problem.weights(), start, settings)
    return reference.sinkhorn(_soft_maximum(problem, settings), *problem.weights(), start, settings)


def solve_shard(problem: Problem, start: Tensor | None, settings: Settings, shards: Shards) -> Tensor:
    return reference.sinkhorn_of_shard(_soft_maximum(problem, settings), problem, start, settings, shards)


def _soft_maximum(problem: Problem, settings: Settings) -> reference.SoftMaximum:
    keep_kernel = _is_whole(problem) and math.prod(problem.shape) <= MAX_KERNEL_ELEMENTS
    return (_KeptKernel if keep_kernel else SoftMaximum)(Tiles(problem, settings))


def _is_whole(problem: Problem) -> bool:
    return problem.second is None or fits_whole(problem.shape, problem.first.shape[2])


class _KeptKernel(SoftMaximum):
    """Keeps ``exp((anchors − cost) / ε)``, so that a total is a product with a vector (Schmitzer 2019).

    The kernel is made again, about the current biases, when ε changes or a sum gets too small to trust.
    """

    epsilon = math.nan

    def __call__(self, side: int, bias: Tensor, epsilon: float) -> Tensor:
        if epsilon != self.epsilon:
            self._make(side, bias, epsilon)
        totals, trusted = self._multiply(side, bias)
        if not trusted:
            self._make(side, bias, epsilon)
            totals, _ = self._multiply(side, bias)
        return totals

    def _make(self, side: int, bias: Tensor, epsilon: float) -> None:
        self.kernel = kernel = self.tiles.costs(side)
        own = -exponentiate_(torch.sub(bias[:, None], kernel, out=kernel), epsilon)
        self.epsilon, self.side = epsilon, side
        # A line with no terms has no anchor to speak of.
        own[own == torch.finfo(own.dtype).max] = -math.inf
        self.anchors = (own, bias) if side == ROWS else (bias, own)

    def _multiply(self, side: int, bias: Tensor) -> tuple[Tensor, bool]:
        own, other = self.anchors[side], self.anchors[1 - side]
        moves = torch.where(bias == -math.inf, bias, bias - other)[:, None]
        top = exponentiate_(moves, self.epsilon)
        sums = torch.bmm(moves, self.kernel.mT if side == self.side else self.kernel)[:, 0]
        empty = own == -math.inf
        totals = torch.where(empty, own, top + self.epsilon * sums.log() - own)
        return totals, bool(((sums > _LEAST_SUM) | empty).all())


class _SlackTotals:
    def __init__(self, tiles: Tiles, whole: bool) -> None:
        self.tiles, stored = tiles, tiles.problem.first
        if tiles.points is None and stored.dtype in (torch.float32, torch.float64):
            self.whole: Tensor | None = stored
        else:
            self.whole = tiles.costs(ROWS) if whole else None

    def __call__(self, side: int, own: Tensor, bias: Tensor, margin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        from .slacks import total_slacks

        totals = own.new_empty(3, *own.shape)
        if self.whole is not None:
            total_slacks(self.whole if side == ROWS else self.whole.mT, own, bias, margin, totals)
        else:
            for window, costs in self.tiles.over(side):
                total_slacks(costs, own[window], bias[window[0]], margin[window], totals[:, *window])
        return totals[0], totals[1], totals[2]
