"""Balanced Sinkhorn at one ε, on problems that a block's registers can hold."""

import itertools

import torch

from ..._runtime import Kernel, Launch, cdiv, gpu, kernel_variants, next_power_of_two
from .stored import Batch

# Within a warp, small tiles are quicker to start. Beyond it, large ones need fewer exchanges.
_MOST_THREADS = {4: 32, 8: 256}
_UNUSED = ("words", "arrays_at", "costs_at", "pitch", "row_lanes", "row_pieces", "col_lanes", "col_pieces")


@kernel_variants(
    list(itertools.product((torch.half, torch.bfloat16, torch.float), _MOST_THREADS, (False, True)))
)
def kernel(cost: torch.dtype, tile: int, accelerates: bool) -> Kernel:
    """The state of acceleration would crowd a plain solve's registers."""
    return Kernel(__file__, "sinkhorn_in_registers", COST=cost, TILE=tile, ACCELERATES=accelerates)


def bind(batch: Batch, accelerates: bool) -> Launch | None:
    """Give each thread a square tile, or return None if the kernel cannot take the batch."""
    count, n, m = batch.shape
    for tile, most in _MOST_THREADS.items() if batch.one_launch and batch.cost != torch.float64 else ():
        height, width = (next_power_of_two(cdiv(side, tile)) for side in (n, m))
        if width <= 32 and (size := height * width) <= most:
            threads, grid = max(32, size), dict(problems=count, height=height, width=width, team=1)
            fields = dict(dict.fromkeys(_UNUSED, 0), row_weight=1 / n, col_weight=1 / m, **grid)
            shared_bytes = tile * (28 * threads + (size // 2 * width if size > 32 else 0))
            if shared_bytes > gpu.limits(batch.device).shared_bytes:
                break
            blocks = cdiv(count * size, threads)
            return batch.bind(kernel(batch.cost, tile, accelerates), blocks, threads, shared_bytes, fields)
    return None
