"""How the kernels of ``sweep.cuh`` are shaped."""

import math
from typing import Any, NamedTuple

import torch

from ..._runtime import Kernel, Launch, cdiv, gpu
from .._format import BLOCK, Rotation
from .codebook import code_defines
from .prepare_queries import count_steps


class Shape(NamedTuple):
    """A warp's tiles of 16 rows and of 4 queries, and the rows that it takes before it moves on."""

    row_tiles: int
    column_tiles: int
    threads: int
    group_rows: int

    def padded(self, queries: int) -> int:
        """Return their number in whole batches."""
        return queries + -queries % (4 * self.column_tiles)


SHAPES = Shape(2, 1, 512, 32), Shape(2, 4, 512, 32), Shape(4, 8, 256, 64)


def shape_for(queries: int) -> Shape:
    """Return the narrowest that takes them in one batch, or the widest."""
    return next((shape for shape in SHAPES if queries <= 4 * shape.column_tiles), SHAPES[-1])


def defines(bits: int, shape: Shape) -> dict[str, Any]:
    """Return the macros of ``sweep.cuh``."""
    return dict(code_defines(bits), **{name.upper(): size for name, size in shape._asdict().items()}, PIECE=4)


def bind(
    kernel: Kernel, shape: Shape, shared_bytes: int, device: torch.device, queries: int, groups: int,
    rotation: Rotation,
) -> Launch:  # fmt: skip
    """Cut so many groups among thread blocks, in whole waves where that leaves each enough to do."""
    limits, batches = gpu.limits(device), cdiv(queries, 4 * shape.column_tiles)
    rounds = cdiv(32 * groups, shape.threads)
    waves = min(8, batches // math.gcd(limits.multiprocessors, batches), 1 + rounds * batches // 1024)
    splits = max(1, min(rounds, waves * limits.multiprocessors // batches))
    return kernel.bind(
        device, batches * splits, shape.threads, shared_bytes, pdl=limits.capability >= gpu.HOPPER,
        blocks=rotation.width // BLOCK, batches=batches, splits=splits, queries=queries,
        steps=count_steps(rotation),
    )  # fmt: skip
