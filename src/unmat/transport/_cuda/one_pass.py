"""Sinkhorn with one read of the costs for each round, on rows that a block's registers can hold."""

import torch

from ..._runtime import Constants, Kernel, Launch, cdiv, gpu, kernel_variants, next_power_of_two
from .._problem import ROWS
from . import stored
from .state import PRECISIONS
from .stored import Batch, SharedMemory

_BIASES_AT = Constants("transport/_cuda/one_pass.cu").BIASES_AT


def _widths(cost: torch.dtype) -> tuple[int, ...]:
    return (8,) if cost == torch.float64 else (16, 32)


@kernel_variants(
    [(*precision, width, False) for precision in PRECISIONS for width in _widths(precision[0])]
    + [(*precision, _widths(precision[0])[0], True) for precision in PRECISIONS]
)
def kernel(cost: torch.dtype, real: torch.dtype, width: int, shares_warps: bool) -> Kernel:
    """A thread holds ``width`` columns. The code for rows that share a warp is a third of the whole."""
    return Kernel(__file__, "sinkhorn_one_pass", COST=cost, REAL=real, WIDTH=width, SHARES_WARPS=shares_warps)


def bind(batch: Batch) -> Launch | None:
    """Give each row a group of lanes, or return None if the kernel cannot read the rows well."""
    (count, n, m), team, real = batch.shape, batch.team, batch.real.itemsize
    for width in _widths(batch.cost):
        lanes = next_power_of_two(cdiv(m, width))
        shared = SharedMemory(_BIASES_AT + 2 * lanes * width * real, batch.device)
        if lanes <= 512 and shared.used <= gpu.limits(batch.device).shared_bytes:
            break
    else:
        return None
    threads = max(lanes, stored.block_threads(n * lanes // team // (4 if batch.is_crowded else 1)))
    sums_at = shared.take(threads * width * real, wanted=threads > lanes)
    threads = threads if sums_at else lanes  # Only a lone group can do without that room.
    fields = batch.lay_out(False, threads, shared, m + -m % 4)
    if batch.contiguous_side != ROWS and not fields["costs_at"]:
        return None
    fields.update(lanes=lanes, sums_at=sums_at, block_sums_at=fields["words"])
    fields["words"] += 0 if team == 1 and sums_at else team * lanes * width * real // 8
    chosen = kernel(batch.cost, batch.real, width, lanes < 32)
    return batch.bind(chosen, count * team, threads, shared.used, fields)
