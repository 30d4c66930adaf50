"""Which Hopper kernels serve a sketched layer's inference, and its tensors as they take them."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime import launch
from .._runtime.memory import aligned
from . import _cuda_narrow, _cuda_wide

_MAX_SIZE = 2**30

Products = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor], None]


@functools.lru_cache(maxsize=4096)
def choose(device: torch.device, count: int, down: torch.Size, up: torch.Size) -> Products | None:
    """Return the launches for ``count`` inputs, or None for sizes that the kernels refuse or lose at."""
    (width, inputs), (outputs, same_width) = down, up
    if width != same_width or any(size % 8 or not 0 < size <= _MAX_SIZE for size in (width, inputs, outputs)):
        return None
    if not 0 < (rows := count // inputs) <= _MAX_SIZE:
        return None
    sizes = rows, inputs, outputs, width, launch.device_limits(device).multiprocessors
    if shape := _cuda_narrow.choose_shape(*sizes):  # First, since one launch costs the host less than two.
        return functools.partial(_cuda_narrow.multiply, shape)
    if steps := _cuda_wide.choose_steps(*sizes):
        return functools.partial(_cuda_wide.multiply, steps)
    return None


def multiply(products: Products, x: Tensor, down: Tensor, up: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x downᵀ upᵀ + bias, for tensors of one half type whose sizes ``choose`` took."""
    outputs = up.shape[0]
    y = x.new_empty((*x.shape[:-1], outputs))
    up = up if up.stride() == (1, outputs) and up.data_ptr() % 16 == 0 else aligned(up.T).T
    products(aligned(x), aligned(down), up, bias if bias is None else aligned(bias), y)
    return y
