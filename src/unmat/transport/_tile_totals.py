"""The totals of lines that the reference's loops ask for, a float64 tile at a time, on any device."""

import torch
from torch import Tensor

from . import reference
from ._problem import ROWS, Problem, Settings
from ._shards import Shards
from ._tiles import Tiles, exponentiate_, over_tile


def solve(problem: Problem, start: Tensor | None, settings: Settings, shards: Shards | None) -> Tensor:
    """Solve a batch from exact costs, which are made again for every pass."""
    tiles = Tiles(problem, settings)
    if settings.quadratic:
        return reference.dual_ascent(_slack_totals(tiles), problem, start, settings)
    if shards is None:
        return reference.sinkhorn(SoftMaximum(tiles), problem, start, settings)
    return reference.sinkhorn_of_shard(SoftMaximum(tiles), problem, start, settings, shards)


class SoftMaximum:
    """Sinkhorn's."""

    def __init__(self, tiles: Tiles) -> None:
        self.tiles = tiles

    def __call__(self, side: int, bias: Tensor, epsilon: Tensor) -> Tensor:
        totals = bias.new_empty(len(bias), self.tiles.problem.shape[1 + side])
        for window, costs in self.tiles.over(side):
            top = exponentiate_(
                torch.sub(bias[window[0], None], costs, out=costs), over_tile(epsilon, window)
            )
            totals[window] = top + epsilon[window[0]] * costs.sum(2).log_()
        return totals


def _slack_totals(tiles: Tiles) -> reference.SlackTotals:
    def slack_totals(side: int, own: Tensor, bias: Tensor, margin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        totals = own.new_empty(3, *own.shape)
        for window, costs in tiles.over(side):
            found = reference.dense_slack_totals(costs)(ROWS, own[window], bias[window[0]], margin[window])
            totals[:, *window] = torch.stack(found)
        return totals[0], totals[1], totals[2]

    return slack_totals
