"""Sinkhorn on one large problem, with PyTorch's threads on the kernel and its products.

The kernel's first rows are kept, up to a cap. The rest are made in each round, a cache-sized tile at a time.
"""

import torch
from torch import Tensor

from .._problem import COLUMNS, ROWS
from .._tile_totals import SoftMaximum
from .._tiles import Tiles, exponentiate_
from . import rounds
from .rounds import Array, Rules, State

MAX_KERNEL_ELEMENTS = 1 << 25  # 256 MiB


def solve(tiles: Tiles, state: State, rules: Rules, result: Array) -> None:
    """Write the packed result."""
    (_, n, m), windows = tiles.problem.shape, [rows for _, rows in tiles.windows(ROWS)]
    kept_windows = [rows for rows in windows if min(rows.stop, n) * m <= MAX_KERNEL_ELEMENTS]
    kept = torch.empty(
        min(kept_windows[-1].stop, n) if kept_windows else 0, m, dtype=torch.float64, device="cpu"
    )
    tops, row_sums, u, biases, v, column_sums = map(
        torch.from_numpy, (state.tops, state.row_sums, state.u, state.biases, state.v, state.column_sums)
    )

    def make(rows: slice, kernel: Tensor | None) -> Tensor:
        costs = tiles.costs(ROWS, (slice(None), rows))
        values = torch.sub(biases, costs, out=costs if kernel is None else kernel[None])
        tops[rows] = exponentiate_(values, float(state.progress["epsilon"][0]))[0]
        return values[0]

    def multiply(first: int, kernel: Tensor) -> None:
        stop = first + len(kernel)
        torch.mv(kernel, v, out=row_sums[first:stop])
        rounds.scale_rows(state, rules, first, stop)
        column_sums.addmv_(kernel.T, u[first:stop])

    while True:
        for rows in kept_windows if rounds.open_round(state, rules) else ():
            make(rows, kept[rows])
        multiply(0, kept)
        for rows in windows[len(kept_windows) :]:
            multiply(rows.start, make(rows, None))
        if not rounds.balance_columns(state):
            of_rows, epsilon = (
                torch.from_numpy(rounds.row_biases(state, rules)),
                v.new_tensor(state.progress["epsilon"][0]),
            )
            state.balancing[:] = -SoftMaximum(tiles)(COLUMNS, of_rows[None], epsilon.view(1, 1))[0].numpy()
        if rounds.close_round(state, rules, result):
            return
