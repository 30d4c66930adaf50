"""Bounds the merits of groups of rows."""

import torch

from ..._runtime import Kernel, Launch, kernel_variants
from .._format import Rotation, largest_integer
from . import row_tiles
from .row_tiles import SHAPES, Shape


@kernel_variants([(4, shape) for shape in SHAPES], zip((1, 2, 3), SHAPES, strict=True))
def kernel(bits: int, shape: Shape) -> Kernel:
    return Kernel(__file__, "bound_groups", **row_tiles.defines(bits, shape))


def bind(bits: int, device: torch.device, queries: int, groups: int, rotation: Rotation) -> Launch:
    """A query's integers are each off by up to a half, and the bounds' unit is 1,024 of them.

    The rest of the error covers the low bits that a sum drops, and float32's rounding.
    """
    error = 1.1 * rotation.width * largest_integer(bits) / 2048 + 4
    return row_tiles.bind(kernel, bits, device, queries, groups, rotation).with_fields(error=error)
