"""Edge generation's sources on a GPU: for a stored matrix, and for points."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._core.costs import TILE_ELEMENTS, PointCosts
from ..._runtime import FLOAT_TYPES, Kernel, cdiv, kernel_variants
from ..edges import PICKS
from .screen import MAX_ROWS, Screen


@kernel_variants([("cost_pairs",), ("least_slots",), *(("best_in_slots", dtype) for dtype in FLOAT_TYPES)])
def kernel(name: str, dtype: torch.dtype = torch.float64) -> Kernel:
    return Kernel(__file__, name, ELEMENT=dtype)


def _pick_in_tiles(
    tiles: Iterable[Tensor], factor: float, prices: Tensor, temperature: float, seed: int
) -> Tensor:
    picks: list[Tensor] = []
    for tile in tiles:
        in_slots = kernel("best_in_slots", tile.dtype)
        offers = prices.new_empty(len(tile), in_slots.constants.SLOTS)
        columns = prices.new_empty(offers.shape, dtype=torch.int32)
        in_slots.bind(tile.device, *offers.shape)(
            tile=tile.data_ptr(), row_stride=tile.stride(0), col_stride=tile.stride(1), factor=factor,
            prices=prices.data_ptr(), offers=offers.data_ptr(), columns=columns.data_ptr(),
            column_count=len(prices), temperature=temperature, seed=seed + 1021 * len(picks),
        )  # fmt: skip
        picks.append(columns.gather(1, offers.topk(PICKS, largest=False).indices))
    return torch.cat(picks)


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
        fine, coarse = [0.0, 0.0] if screen is None else screen.errors.median(1).values.tolist()
        # The temperatures that drown a screening's errors. The high halves round independently.
        self.fine_noise, self.coarse_noise = float(fine), coarse / math.sqrt(points.x.shape[2] or 1)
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
        picks, rest, least = rows.new_empty(len(rows), PICKS), [], kernel("least_slots")
        for some, their_picks in zip(rows.split(MAX_ROWS), picks.split(MAX_ROWS), strict=True):
            values, columns, runner_up = screen(some, *options)
            assert values.shape[1] == least.constants.SLOTS
            least.bind(rows.device, cdiv(32 * len(some), 256), 256)(
                values=values.data_ptr(), columns=columns.data_ptr(), picks=their_picks.data_ptr(),
                rest=runner_up.data_ptr(), rows=len(some), count=PICKS, last_column=len(screen.y) - 1,
            )  # fmt: skip
            rest.append(runner_up)
        return picks, torch.cat(rest).double() * screen.unit

    def _from_tiles(self, rows: Tensor, prices: Tensor, temperature: float, seed: int) -> Tensor:
        tiles = (self.points.tile(some)[0] for some in rows.split(self.points.rows_per_tile(TILE_ELEMENTS)))
        return _pick_in_tiles(tiles, self.factor, prices, temperature, seed)


class MatrixEdges:
    """Costs that are ``factor`` times a matrix of floats."""

    def __init__(self, matrix: Tensor, factor: float) -> None:
        self.matrix, self.factor = matrix, factor

    def pick(self, turned: bool, prices: Tensor, temperature: float, seed: int, exactly: bool) -> Tensor:
        tiles = (self.matrix.mT if turned else self.matrix).split(MAX_ROWS // 4)
        return _pick_in_tiles(tiles, self.factor, prices, temperature, seed)

    def costs(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.matrix[rows.long(), columns.long()].double().mul_(self.factor)


class PointEdges:
    """Costs that are ``factor`` times those of one problem's points, and the ``screen`` of them if any."""

    def __init__(self, points: PointCosts, factor: float, screen: Screen | None) -> None:
        self.points, self.factor = points, factor
        self.sides = _Side(points, factor, screen), _Side(points.turned(), factor, screen and screen.turned())

    def pick(self, turned: bool, prices: Tensor, temperature: float, seed: int, exactly: bool) -> Tensor:
        return self.sides[turned].pick(prices, temperature, seed, exactly)

    def costs(self, rows: Tensor, columns: Tensor) -> Tensor:
        return _pair_costs(self.points, self.factor, rows, columns)
