"""Finds each query's best rows from the bounds of their groups."""

import torch

from ..._runtime import Kernel, Launch, gpu, kernel_variants
from .codebook import code_defines

_THREADS = 512


@kernel_variants([(4,)], [(1,), (3,)])
def kernel(bits: int) -> Kernel:
    shape = dict(THREADS=_THREADS, PIECE=4, ROW_TILES=2, COLUMN_TILES=1)
    return Kernel(__file__, "refine_groups", **shape, **code_defines(bits))


def bind(bits: int, device: torch.device, queries: int) -> Launch:
    """Give each query a thread block."""
    pdl = gpu.limits(device).capability >= gpu.HOPPER
    return kernel(bits).bind(device, queries, _THREADS, kernel(bits).constants.SHARED_BYTES, pdl=pdl)
