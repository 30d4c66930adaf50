"""Finds each query's best rows from the bounds of their groups."""

import torch

from ..._runtime import Fields, Kernel, Launch, gpu, kernel_variants
from .codebook import code_defines

_THREADS = 512, 256  # The second is for a card with little shared memory.
_ROWS_A_SPLIT = 12


@kernel_variants([(4, 512)], [(1, 512), (3, 256)])
def kernel(bits: int, threads: int) -> Kernel:
    shape = dict(THREADS=threads, PIECE=4, ROW_TILES=2, COLUMN_TILES=1)
    return Kernel(__file__, "refine_groups", **shape, **code_defines(bits))


def choose(bits: int, device: torch.device) -> Kernel:
    """Return the largest that fits."""
    kernels = (kernel(bits, threads) for threads in _THREADS)
    return next(one for one in kernels if gpu.limits(device).shared_bytes >= one.constants.SHARED_BYTES)


def count_splits(device: torch.device, queries: int, k: int) -> int:
    """Return how many blocks score a query's rows beforehand, on multiprocessors that would be idle."""
    splits = min(gpu.limits(device).multiprocessors // queries, k // _ROWS_A_SPLIT)
    return splits if splits > 1 else 0


def bind(bits: int, device: torch.device, queries: int, splits: int, fields: Fields) -> list[Launch]:
    """Give each query a thread block, after the launch of any splits."""
    chosen, pdl = choose(bits, device), gpu.limits(device).capability >= gpu.HOPPER
    shape = chosen.constants.THREADS, chosen.constants.SHARED_BYTES
    return [
        chosen.bind(device, queries * each, *shape, pdl=pdl, splits=splits, is_split=each > 1, **fields)
        for each in (splits, 1)
        if each
    ]
