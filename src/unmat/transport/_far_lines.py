"""The gradient of squared distances at points so far out that Σ G y − (Σ G) x would cancel."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ._problem import ROWS
from ._tiles import Tiles, Window

# At this many blur lengths from the origin, squared, that form has lost 20 of its 53 bits.
_FAR = 2.0**40


class FarLines:
    """Sums G (other point − own point) from the differences, for the far lines of one side."""

    def __init__(self, tiles: Tiles, side: int) -> None:
        assert tiles.points is not None
        self.tiles, self.side, self.vectors = tiles, side, tiles.points.split(tiles.points.vectors)
        blur = tiles.resolution
        squared_blur = blur * blur if tiles.points.metric == "euclidean" else blur
        self.far = tiles.points.split(tiles.norms)[side] > _FAR * squared_blur
        # A GPU is not asked whether there are any.
        has_none = self.far.is_cpu and not self.far.any()
        self.sums = None if has_none else self.vectors[side].new_zeros(self.vectors[side].shape)

    def summing(
        self, weighted: Iterator[tuple[Window, Tensor]], add: Callable[..., None]
    ) -> Iterator[tuple[Window, Tensor]]:
        """Pass on tiles of G's rows, and add up each."""
        for window, tile in weighted:
            own, other = (window, window[0]) if self.side == ROWS else (window[0], window)
            if self.sums is not None:
                points = self.vectors[self.side][own], self.vectors[1 - self.side][other]
                add(tile if self.side == ROWS else tile.mT, *points, self.far[own], self.sums[own])
            yield window, tile

    def mended(self, gradient: Tensor, factor: float) -> Tensor:
        """Replace the far lines' part of a gradient from products, which is ``factor`` times such sums."""
        if self.sums is None:
            return gradient
        return torch.where(self.far[:, :, None], self.sums.mul_(factor), gradient)


def add_differences(tile: Tensor, own: Tensor, others: Tensor, far: Tensor, sums: Tensor) -> None:
    """Add a tile's part to the sums of its far lines."""
    lines = far.any(0).nonzero()[:, 0]
    tile, own = tile[:, lines], own[:, lines]
    for d in range(own.shape[2] if len(lines) else 0):
        sums[:, lines, d] += (others[:, None, :, d] - own[:, :, None, d]).mul_(tile).sum(2)
