"""Edge generation's backend on a GPU, for points."""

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
        self.least_noise = 0.0 if screen is None else float(screen.error.median())

    def pick(self, prices: Tensor, temperature: float, seed: int, exactly: bool) -> Tensor:
        if self.screen is None:
            return self._from_tiles(self.rows, prices, temperature, seed)
        offset, error = self.screen.set_prices(prices)
        noise = 0.0 if exactly or temperature <= self.least_noise else temperature
        parts = [self._screened(self.screen, rows, noise, seed) for rows in self.rows.split(MAX_ROWS)]
        picks, rest = (torch.cat(part) for part in zip(*parts, strict=True))
        if noise:
            return picks
        offers = _pair_costs(
            self.points, self.factor, self.rows.repeat_interleave(PICKS).view_as(picks), picks
        )
        rest = rest.double() * self.screen.unit
        bounds = rest * (1 - rest.sign() * 2.0**-21) - error + offset
        if len(unsure := self.rows[~(offers.add_(prices[picks]).amin(1) <= bounds)]):
            picks[unsure] = self._from_tiles(unsure, prices, temperature, seed)
        return picks

    def _screened(self, screen: Screen, rows: Tensor, noise: float, seed: int) -> tuple[Tensor, Tensor]:
        """Return the rows' picks, and the least screened value among their other columns."""
        values, columns, runner_up = screen(rows, noise, seed)
        values, slots = values.topk(PICKS + 1, largest=False)
        picks = columns.gather(1, slots[:, :PICKS]).clamp_(
            max=self.points.y.shape[1] - 1
        )  # A slot can be empty.
        return picks, torch.minimum(values[:, PICKS], runner_up)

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
