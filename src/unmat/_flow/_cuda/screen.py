"""Screens implicit costs on Tensor Cores, with a bound on the error of doing so."""

import copy
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.costs import PointCosts
from ..._runtime import cdiv, gpu, launch
from .screen_tiles import screen_in_tiles

ROWS, SLOTS, WARPS, STAGES = 128, 64, 8, 3
STEPS = (16, 32, 64)  # along the depth
PARTS = 8  # 512 slots a row: its best two columns rarely share one, and its best 16 mostly do not
MAX_ROWS = 1 << 15  # at a time, which keeps the slots to 128 MiB


class Screened(NamedTuple):
    """Each row's best column in each slot, and the least value that its slots dropped."""

    values: Tensor
    columns: Tensor
    runner_up: Tensor


def _unit_scale(x: Tensor, centre: Tensor) -> Tensor:
    # Entries of up to 1,024 keep even the low halves of small ones clear of float16's underflow.
    largest = torch.maximum(x.amax(0) - centre, centre - x.amin(0)).amax()
    return torch.where(largest > 0, largest / 1024, 1)


def _split(x: Tensor, centre: Tensor, scale: Tensor, low_third: int, step: int) -> tuple[Tensor, Tensor]:
    """Return ``(x - centre) / scale`` as its high halves twice and its low halves once, and its norms."""
    n, d = x.shape
    thirds, norms = x.new_zeros(n, 3 * d + -3 * d % step, dtype=torch.float16), x.new_empty(n)
    rows = max(1, (1 << 22) // d)  # at a time, to keep the float64 temporaries small
    for some, halves, some_norms in zip(x.split(rows), thirds.split(rows), norms.split(rows), strict=True):
        scaled = (some - centre).div_(scale)
        high = scaled.half()
        for third in range(3):
            halves[:, third * d : (third + 1) * d] = scaled - high if third == low_third else high
        some_norms.copy_(scaled.norm(dim=1))
    return thirds, norms


class Screen:
    """Writes a scaled cost as ``offset[i] + column_offset[j] + unit * (x[i] · y[j])`` in float16 pairs.

    Both sets are centred, so the product holds only what varies from pair to pair. Each number is
    split in a high and a low half, and the three products that matter are one product of triple depth.
    A coarse screening takes only its last third, the high halves.
    """

    def __init__(self, points: PointCosts, factor: float, in_tiles: bool = False) -> None:
        x, y, self.in_tiles = points.x[0], points.y[0], in_tiles
        x_centre, y_centre = x.mean(0), y.mean(0)
        weight = -2 * factor if points.power else factor
        self.offset = weight * (x @ y_centre)
        self.column_offset = weight * (y @ x_centre - y_centre @ x_centre)
        if points.power:
            self.offset += factor * points.x_norms[0]
            self.column_offset += factor * points.y_norms[0]
        x_scale, y_scale = _unit_scale(x, x_centre), _unit_scale(y, y_centre)
        self.unit = unit = abs(weight) * x_scale * y_scale

        self.dimensions, depth = x.shape[1], 3 * x.shape[1]
        self.step = next((step for step in STEPS if depth <= 3 * step), STEPS[-1])
        self.low_steps = 2 * x.shape[1] // self.step
        self.x, x_norms = _split(x, x_centre, math.copysign(1, weight) * x_scale, 0, self.step)
        self.y, y_norms = _split(y, y_centre, y_scale, 1, self.step)
        # The halves and the float32 bias cost a few units in the last place. Tensor Cores truncate,
        # which is allowed four more in each 16-deep step. The last term is for float64 itself.
        x_reach, y_reach = (
            points.x_norms[0].sqrt() + x_centre.norm(),
            points.y_norms[0].sqrt() + y_centre.norm(),
        )

        def errors(norms: Tensor, reach: Tensor, other_norms: Tensor, other_reach: Tensor) -> Tensor:
            products = unit * (norms + 1) * (other_norms.amax() + 1)
            magnitude = (reach + other_reach.amax()).square() if points.power else reach * other_reach.amax()
            fine = products * (16 + depth / 4) * 2.0**-23 + abs(weight) * magnitude * 2.0**-48
            return torch.stack([fine, fine + products * 2.0**-10])

        self.errors = errors(x_norms, x_reach, y_norms, y_reach)  # of each row, in full and coarsely
        self._turned_errors = functools.partial(errors, y_norms, y_reach, x_norms, x_reach)

    def turned(self) -> "Screen":
        """Return the screen of the transposed costs, which shares this one's halves."""
        other = copy.copy(self)
        other.x, other.y, other.offset, other.column_offset = self.y, self.x, self.column_offset, self.offset
        other.errors = self._turned_errors()
        return other

    def set_prices(self, prices: Tensor) -> tuple[Tensor, Tensor]:
        """Screen at these prices from now on. Returns each row's offset, and its two errors."""
        bias = self.column_offset + prices
        least = bias.amin()
        # Rounding a huge bias down to float32's range keeps every bound a bound.
        scaled = torch.where(bias < math.inf, ((bias - least) / self.unit).clamp_(max=1e38), math.inf)
        self.bias = scaled.float()
        return self.offset + least, self.errors + least.abs() * 2.0**-48

    def __call__(
        self, rows: Tensor, coarsely: bool = False, temperature: float = 0.0, seed: int = 0
    ) -> Screened:
        """Screen the given rows against every column, with Gumbel noise at any ``temperature`` above 0."""
        count, m, device = len(rows), len(self.y), rows.device
        temperature = temperature and min(temperature / float(self.unit), 1e35)
        if self.in_tiles:
            x, y = (side[:, : 2 * self.dimensions] for side in (self.x[rows], self.y))
            return Screened(*screen_in_tiles(x, y, self.bias, PARTS * SLOTS, temperature, seed))
        from .screen_triton import screen_columns

        values = torch.empty(count, PARTS * SLOTS, dtype=torch.float32, device=device)
        columns = torch.empty(count, PARTS * SLOTS, dtype=torch.int32, device=device)
        runner_up = torch.empty(count, PARTS, dtype=torch.float32, device=device)
        with launch.on_device(device):
            launch.bind_triton(
                screen_columns, device, (cdiv(count, ROWS), PARTS),
                x=self.x, y=self.y, bias=self.bias, rows=rows, values=values, columns=columns,
                runner_up=runner_up, row_count=count, column_count=m,
                columns_per_part=cdiv(m, PARTS * SLOTS) * SLOTS, depth=self.x.shape[1] // self.step,
                skipped=self.low_steps * coarsely, temperature=temperature, seed=seed,
                NOISY=temperature > 0, ROWS=ROWS, SLOTS=SLOTS, STEP=self.step,
                num_warps=WARPS, num_stages=STAGES,
            )()  # fmt: skip
        return Screened(values, columns, runner_up.amin(1))


def screen_of(points: PointCosts, factor: float) -> Screen | None:
    """Return None for costs that are no product, or outside the range in which the error bound holds."""
    if points.power == 1 or points.x.shape[2] == 0:
        return None
    screen = Screen(points, factor, not gpu.runs_triton(points.x.device))
    return screen if 1e-250 < float(screen.unit) < 1e250 else None
