"""Edge generation's backend on a GPU, for points."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._core.costs import TILE_ELEMENTS, PointCosts
from ..._runtime import Kernel, cdiv, kernel_variants
from .._edges import PICKS
from . import graph_auction, graph_paths
from .screen import MAX_ROWS, Screen


@kernel_variants([("best_in_slots",), ("cost_pairs",)])
def kernel(name: str) -> Kernel:
    return Kernel(__file__, name)


def _pair_costs(points: PointCosts, factor: float, rows: Tensor, columns: Tensor) -> Tensor:
    costs, pairs = points.x.new_empty(rows.shape), kernel("cost_pairs")
    pairs.bind(rows.device, cdiv(rows.numel() * pairs.constants.LANES_PER_PAIR, 256), 256)(
        x=points.x.data_ptr(), y=points.y.data_ptr(), rows=rows.data_ptr(), columns=columns.data_ptr(),
        costs=costs.data_ptr(), pairs=rows.numel(), dimensions=points.x.shape[2],
        power=points.power, factor=factor,
    )  # fmt: skip
    return costs


class _Side:
    """Picks columns for the rows of a problem, or of its transpose."""

    def __init__(self, points: PointCosts, factor: float, screen: Screen | None) -> None:
        self.points, self.factor, self.screen = points, factor, screen
        self.rows = torch.arange(points.x.shape[1], dtype=torch.int32, device=points.x.device)
        self.fine_noise: float
        self.fine_noise, coarse_error = (
            (0.0, 0.0) if screen is None else screen.errors.median(1).values.tolist()
        )
        self.coarse_noise = coarse_error / math.sqrt(points.x.shape[2] or 1)  # Its roundings are independent.
        self.tries_coarsely = screen is not None and screen.low_steps > 1

    def pick(self, prices: Tensor, temperature: float, seed: int, exactly: bool) -> Tensor:
        """Each row takes the cheapest precision that shows its best column: high halves, both, or float64."""
        if (screen := self.screen) is None:
            return self._from_tiles(self.rows, prices, temperature, seed)
        offset, errors = screen.set_prices(prices)
        if not exactly and temperature > self.fine_noise:
            return self._screened(screen, self.rows, temperature > self.coarse_noise, temperature, seed)[0]
        rows, picks = self.rows, self.rows.new_empty(len(self.rows), PICKS)
        for coarsely in (True, False) if self.tries_coarsely else (False,):
            found, rest = self._screened(screen, rows, coarsely, 0.0, 0)
            bounds = rest * (1 - rest.sign() * 2.0**-21) + (offset - errors[int(coarsely)])[rows]
            costs = _pair_costs(self.points, self.factor, rows.repeat_interleave(PICKS).view_as(found), found)
            picks[rows] = found
            if not len(rows := rows[~(costs.add_(prices[found]).amin(1) <= bounds)]):
                return picks
            self.tries_coarsely &= 2 * len(rows) < len(self.rows)
        picks[rows] = self._from_tiles(rows, prices, temperature, seed)
        return picks

    def _screened(self, screen: Screen, rows: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        """Return the rows' picks, and the least screened value among their other columns."""
        picks, rest = [], []
        for some in rows.split(MAX_ROWS):
            values, columns, runner_up = screen(some, *options)
            values, slots = values.topk(PICKS + 1, largest=False)
            picks.append(columns.gather(1, slots[:, :PICKS]))
            rest.append(torch.minimum(values[:, PICKS], runner_up))
        last = self.points.y.shape[1] - 1  # An empty slot names a column past it.
        return torch.cat(picks).clamp_(max=last), torch.cat(rest).double() * screen.unit

    def _from_tiles(self, rows: Tensor, prices: Tensor, temperature: float, seed: int) -> Tensor:
        slots, step, picks = (
            kernel("best_in_slots").constants.SLOTS,
            self.points.rows_per_tile(TILE_ELEMENTS),
            [],
        )
        for many in rows.split(max(step, MAX_ROWS // 4)):
            offers, columns = prices.new_empty(len(many), slots), rows.new_empty(len(many), slots)
            for first in range(0, len(many), step):
                tile, seed = self.points.tile(many[first : first + step]), seed + 1021
                kernel("best_in_slots").bind(rows.device, tile.shape[1], slots)(
                    tile=tile.data_ptr(), prices=prices.data_ptr(), column_count=len(prices),
                    offers=offers[first].data_ptr(), columns=columns[first].data_ptr(),
                    factor=self.factor, temperature=temperature, seed=seed,
                )  # fmt: skip
            picks.append(columns.gather(1, offers.topk(PICKS, largest=False).indices))
        return torch.cat(picks)


class PointEdges:
    """Costs that are ``factor`` times those of one problem's points, and the ``screen`` of them if any."""

    bid, augment = staticmethod(graph_auction.bid), staticmethod(graph_paths.augment)

    def __init__(self, points: PointCosts, factor: float, screen: Screen | None) -> None:
        self.points, self.factor = points, factor
        self.sides = _Side(points, factor, screen), _Side(points.turned(), factor, screen and screen.turned())

    def pick(self, turned: bool, prices: Tensor, temperature: float, seed: int, exactly: bool) -> Tensor:
        return self.sides[turned].pick(prices, temperature, seed, exactly)

    def costs(self, rows: Tensor, columns: Tensor) -> Tensor:
        return _pair_costs(self.points, self.factor, rows, columns)
