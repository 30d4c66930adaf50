"""Bounds the merits of groups of rows for many queries, by wgmma."""

import torch

from ..._runtime import Kernel, gpu, kernel_variants
from . import sweep
from .sweep import Shape

SHAPES = Shape(1, 4, 512, 32), Shape(1, 8, 512, 32), Shape(1, 16, 512, 64)
_FEW_QUERIES = 4
_SHARED_BYTES = 227 * 1024


@kernel_variants([(4, shape) for shape in SHAPES], zip((1, 2, 3), SHAPES, strict=True))
def kernel(bits: int, shape: Shape) -> Kernel:
    return Kernel(__file__, "bound_groups_sm90", **sweep.defines(bits, shape))


def choose(bits: int, queries: int, steps: int, device: torch.device) -> tuple[Kernel, Shape, int] | None:
    """Return the narrowest that takes them in one batch, or the widest whose digits fit, if any does."""
    found = None
    for shape in SHAPES if gpu.is_hopper(device) and queries > _FEW_QUERIES else ():
        source = kernel(bits, shape).constants
        if (needed := source.DIGITS_AT + steps * source.STEP_BYTES) <= _SHARED_BYTES:
            found = kernel(bits, shape), shape, needed
        if queries <= 4 * shape.column_tiles:
            break
    return found
