"""The shared operators on a CPU."""

import functools

import torch
from torch import Tensor

from ..._runtime.cpu import run_in_threads
from .butterflies import transform_rows
from .distances import finish_distances


def hadamard(x: Tensor) -> Tensor:
    length = x.shape[-1]
    result = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
    source = x.detach() if x.dtype == result.dtype and x.is_contiguous() else result.copy_(x.detach())
    arrays = source.view(-1, length).numpy(), result.view(-1, length).numpy()
    run_in_threads(functools.partial(transform_rows, *arrays), len(arrays[0]), length // 2)
    return result.to(x.dtype)


def squared_distances(x: Tensor, y: Tensor, x_norms: Tensor, y_norms: Tensor, share: float) -> Tensor:
    tile = torch.bmm(x, y.mT)
    finish_distances(*(part.numpy() for part in (tile, x, y, x_norms, y_norms)), share)
    return tile
