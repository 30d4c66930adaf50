"""Bounds the merits of groups of rows."""

from ..._runtime import Kernel, kernel_variants
from . import sweep
from .sweep import SHAPES, Shape


@kernel_variants([(4, shape) for shape in SHAPES], zip((1, 2, 3), SHAPES, strict=True))
def kernel(bits: int, shape: Shape) -> Kernel:
    return Kernel(__file__, "bound_groups", **sweep.defines(bits, shape))


def choose(bits: int, queries: int) -> tuple[Kernel, Shape, int]:
    """Return a kernel, its shape and its shared memory."""
    shape = sweep.shape_for(queries)
    return kernel(bits, shape), shape, kernel(bits, shape).constants.DIGITS_AT
