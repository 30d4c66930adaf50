"""How the kernels of ``row_tiles.cuh`` are shaped."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._runtime import Kernel, Launch, cdiv, gpu
from .._format import BLOCK, Rotation
from .codebook import code_defines
from .prepare_queries import count_steps

_SHARED_BYTES = 34 * 1024  # the codebook, and a batch's terms
_MOST_LEAD = 6 * 1024


class Shape(NamedTuple):
    """A warp's tiles of 16 rows and of 4 queries."""

    row_tiles: int
    column_tiles: int
    threads: int

    @property
    def group_rows(self) -> int:
        """Those that a warp takes at a time."""
        return 16 * self.row_tiles

    def padded(self, queries: int) -> int:
        """Return their number in whole batches."""
        return queries + -queries % (4 * self.column_tiles)


SHAPES = Shape(2, 1, 512), Shape(2, 4, 512), Shape(4, 8, 256)


def shape_for(queries: int) -> Shape:
    """Return the narrowest that takes them in one batch, or the widest."""
    return next((shape for shape in SHAPES if queries <= 4 * shape.column_tiles), SHAPES[-1])


def defines(bits: int, shape: Shape) -> dict[str, Any]:
    """Return the macros of ``row_tiles.cuh``."""
    tiles = dict(ROW_TILES=shape.row_tiles, COLUMN_TILES=shape.column_tiles)
    return dict(code_defines(bits), **tiles, THREADS=shape.threads, PIECE=4)


def bind(
    kernel: Callable[[int, Shape], Kernel], bits: int, device: torch.device, queries: int, groups: int,
    rotation: Rotation,
) -> Launch:  # fmt: skip
    """Cut so many groups among thread blocks, so that they come in whole waves."""
    shape, limits, blocks = shape_for(queries), gpu.limits(device), rotation.width // BLOCK
    batches = cdiv(queries, 4 * shape.column_tiles)
    splits = limits.multiprocessors // math.gcd(limits.multiprocessors, batches)
    splits = min(splits, cdiv(32 * groups, shape.threads), cdiv(8 * limits.multiprocessors, batches))
    return kernel(bits, shape).bind(
        device, batches * splits, shape.threads, _SHARED_BYTES, pdl=limits.capability >= gpu.HOPPER,
        blocks=blocks, batches=batches, splits=splits, queries=queries, steps=count_steps(rotation),
        lead=min(_MOST_LEAD, shape.group_rows * blocks * bits) if batches == 1 else 0,
    )  # fmt: skip
