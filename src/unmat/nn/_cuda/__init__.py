"""Which Hopper kernels serve a sketched layer's inference."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._runtime import address, aligned, allocator, per_shape
from . import gemm_sm90, low_rank_sm90
from .pipeline import Sizes

_MAX_SIZE = 2**30


@per_shape
def bind(
    x: torch.Size, down: torch.Size, up: torch.Size, dtype: torch.dtype, device: torch.device
) -> Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor] | None:
    """Return x downᵀ upᵀ + bias for a half type, or None for sizes that the kernels refuse or lose at."""
    (width, inputs), (outputs, same_width), rows = down, up, math.prod(x[:-1])
    if any(size % 8 or not 0 < size <= _MAX_SIZE for size in (width, inputs, outputs)):
        return None
    if (width, inputs) != (same_width, x[-1]) or not 0 < rows <= _MAX_SIZE:
        return None
    sizes = Sizes(rows, inputs, width, outputs, dtype, device)
    # One launch costs the host less than two.
    if (products := low_rank_sm90.bind(sizes) or gemm_sm90.bind(sizes)) is None:
        return None
    new_result = allocator((*x[:-1], outputs), dtype, device)

    def multiply(x: Tensor, down: Tensor, up: Tensor, bias: Tensor | None) -> Tensor:
        x, down, bias, y = aligned(x), aligned(down), None if bias is None else aligned(bias), new_result()
        up = up if up.stride() == (1, outputs) and up.data_ptr() % 16 == 0 else aligned(up.T)
        products(x.data_ptr(), down.data_ptr(), up.data_ptr(), address(bias), y.data_ptr())
        return y

    return multiply
