"""Which Hopper kernels serve a sketched layer's inference."""

import math

import torch

from ..._runtime.launch import per_shape
from . import gemm_sm90, low_rank_sm90
from .pipeline import Products, Sizes

_MAX_SIZE = 2**30


@per_shape
def bind(
    x: torch.Size, down: torch.Size, up: torch.Size, dtype: torch.dtype, device: torch.device
) -> Products | None:
    """Return the launches of x downᵀ upᵀ for a half type, or None for sizes that the kernels refuse or lose at."""
    (width, inputs), (outputs, same_width), rows = down, up, math.prod(x[:-1])
    if any(size % 8 or not 0 < size <= _MAX_SIZE for size in (width, inputs, outputs)):
        return None
    if (width, inputs) != (same_width, x[-1]) or not 0 < rows <= _MAX_SIZE:
        return None
    sizes = Sizes(rows, inputs, width, outputs, dtype, device)
    return low_rank_sm90.bind(sizes) or gemm_sm90.bind(sizes)  # One launch costs the host less than two.
