"""Sinkhorn on one large problem, whose rows go three ways so that its time has no step at any size.

The first rows are a small problem's. More of the kernel is kept, up to a cap, for PyTorch's threads to
multiply. The rest is made in each round, a cache-sized tile at a time.
"""

import numpy as np
import torch
from torch import Tensor

from .. import _tiles
from .._problem import COLUMNS, ROWS
from .._tile_totals import SoftMaximum
from .._tiles import Tiles, exponentiate_
from . import rounds, small
from .rounds import Array, Rules, State

MAX_SMALL_COSTS = 1 << 21  # One core takes as long for these as PyTorch's threads, which read them twice.


def solve(tiles: Tiles, state: State, rules: Rules, result: Array) -> None:
    """Write the packed result."""
    _, n, m = tiles.problem.shape
    stop = min(n, _tiles.MAX_KEPT_COSTS // m)
    # NumPy asks for huge pages, which are much quicker to touch for the first time.
    start, kept = min(stop, MAX_SMALL_COSTS // m), torch.from_numpy(np.empty((stop, m)))
    first_rows, step = kept[:start].numpy(), next(tiles.windows(ROWS))[1].stop
    tops, row_sums, u, biases, v, column_sums = map(
        torch.from_numpy, (state.tops, state.row_sums, state.u, state.biases, state.v, state.column_sums)
    )

    def make(rows: slice, is_kept: bool) -> Tensor:
        costs = tiles.costs(ROWS, (slice(None), rows))
        values = torch.sub(biases, costs, out=kept[None, rows] if is_kept else costs)
        tops[rows] = exponentiate_(values, float(state.progress["epsilon"][0]))[0]
        return values[0]

    def multiply(first: int, kernel: Tensor) -> None:
        last = first + len(kernel)
        torch.mv(kernel, v, out=row_sums[first:last])
        rounds.scale_rows(state, rules, first, last)
        column_sums.addmv_(kernel.T, u[first:last])

    while True:
        if rounds.open_round(state, rules):
            for first in range(0, start, step):
                costs = tiles.costs(ROWS, (slice(None), slice(first, min(first + step, start))))
                small.make_kernel(costs[0].numpy(), state, first_rows, first)
            for first in range(start, stop, step):
                make(slice(first, min(first + step, stop)), True)
        small.sweep(first_rows, state, rules.row_inverse_relax)
        multiply(start, kept[start:])
        for first in range(stop, n, step):
            multiply(first, make(slice(first, first + step), False))
        if not rounds.balance_columns(state):
            of_rows = torch.from_numpy(rounds.row_biases(state, rules))[None]
            epsilon = v.new_full((1, 1), state.progress["epsilon"][0])
            state.balancing[:] = -SoftMaximum(tiles)(COLUMNS, of_rows, epsilon)[0].numpy()
        if rounds.close_round(state, rules, result):
            return
