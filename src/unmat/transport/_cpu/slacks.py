"""Dual ascent's totals in one compiled pass, where PyTorch would take six."""

import itertools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._runtime import cdiv
from ..._runtime.cpu import jit, run_in_threads
from .._problem import ROWS
from .._tiles import Tile, Tiles, Window

Array = NDArray[Any]


@jit
def _along(
    costs: Array, own: Array, bias: Array, margin: Array, totals: Array, start: int, stop: int
) -> None:
    for job in range(start, stop):
        problem, line = divmod(job, costs.shape[1])
        potential, floor = own[problem, line], -margin[problem, line]
        total, count, top = 0.0, 0, -np.inf
        for other in range(costs.shape[2]):
            slack = potential + bias[problem, other] - costs[problem, line, other]
            if not slack <= min(floor, top) and bias[problem, other] != -np.inf:
                total += 0.0 if slack <= 0 else slack
                count += slack > floor
                top = max(top, slack)
        totals[0, problem, line], totals[1, problem, line], totals[2, problem, line] = total, count, top


_STRIP = 512


@jit
def _across(
    costs: Array, own: Array, bias: Array, margin: Array, totals: Array, start: int, stop: int
) -> None:
    strips = cdiv(costs.shape[1], _STRIP)
    for job in range(start, stop):
        problem, strip = divmod(job, strips)
        some = slice(strip * _STRIP, (strip + 1) * _STRIP)
        potentials, floors = own[problem, some].copy(), -margin[problem, some]
        total, count = np.zeros(len(floors)), np.zeros(len(floors))
        top = np.full(len(floors), -np.inf)
        for other in range(costs.shape[2]):
            other_bias, row = bias[problem, other], costs[problem, some, other]
            if other_bias == -np.inf:
                continue
            for line in range(len(floors)):
                slack = potentials[line] + other_bias - row[line]
                total[line] += 0.0 if slack <= 0 else slack
                count[line] += 1.0 if slack > floors[line] else 0.0
                top[line] = slack if slack > top[line] else top[line]
        totals[0, problem, some], totals[1, problem, some], totals[2, problem, some] = total, count, top


def _total_slacks(costs: Tensor, own: Tensor, bias: Tensor, margin: Tensor, totals: Tensor) -> None:
    """Fill ``totals`` [3, B, lines] for ``costs`` [B, lines, length], reading them in their stored order."""
    batch, lines, length = costs.shape
    arrays = [tensor.numpy() for tensor in (costs, own, bias, margin, totals)]
    # A cost takes about a nanosecond, far less than the operations that run_in_threads counts in.
    if costs.stride(2) <= costs.stride(1):
        run_in_threads(lambda *jobs: _along(*arrays, *jobs), batch * lines, length // 8)
    else:
        work = length * min(lines, _STRIP) // 8
        run_in_threads(lambda *jobs: _across(*arrays, *jobs), batch * cdiv(lines, _STRIP), work)


class SlackTotals:
    """The function that the reference's loop asks for. It keeps what it may of costs that have to be made."""

    def __init__(self, tiles: Tiles) -> None:
        self.tiles, stored, whole = tiles, tiles.problem.first, (slice(None), slice(None))
        self.others: list[Window] = []
        if tiles.points is None and stored.dtype in (torch.float32, torch.float64):
            self.kept = [Tile(whole, stored)]
        else:
            windows, self.others = tiles.split_windows()
            self.kept = list(tiles.over(ROWS, windows if self.others else [whole]))

    def __call__(self, side: int, own: Tensor, bias: Tensor, margin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        totals = own.new_empty(3, *own.shape)
        for window, costs in itertools.chain(self.kept, self.tiles.over(ROWS, self.others)):
            problems, rows = window
            if side == ROWS:
                _total_slacks(costs, own[window], bias[problems], margin[window], totals[:, *window])
                continue
            part = torch.empty_like(so_far := totals[:, problems]) if rows.start else totals[:, problems]
            _total_slacks(costs.mT, own[problems], bias[window], margin[problems], part)
            if rows.start:
                so_far[:2] += part[:2]
                so_far[2] = so_far[2].maximum(part[2])
        return totals[0], totals[1], totals[2]
