"""Either method on stored costs of any size and strides, with a pass for each side of each round."""

import torch

from ..._core._cuda.groups import GROUP_BYTES
from ..._runtime import Kernel, Launch, kernel_variants
from . import stored
from .state import METHODS, PRECISIONS
from .stored import Batch, SharedMemory


@kernel_variants([(*precision, quadratic) for precision in PRECISIONS for quadratic in METHODS])
def kernel(cost: torch.dtype, real: torch.dtype, quadratic: bool) -> Kernel:
    return Kernel(__file__, "transport_two_pass", COST=cost, REAL=real, METHOD=METHODS[quadratic])


def bind(batch: Batch, quadratic: bool) -> Launch:
    """Give a thread about 16 costs, or 64 when other problems keep the multiprocessor busy."""
    (count, n, m), shared = batch.shape, SharedMemory(GROUP_BYTES, batch.device)
    threads = stored.block_threads(n * m // batch.team // (64 if batch.is_crowded else 16))
    fields = batch.lay_out(quadratic, threads, shared, m | 1)  # An odd pitch puts rows in different banks.
    chosen = kernel(batch.cost, batch.real, quadratic)
    return batch.bind(chosen, count * batch.team, threads, shared.used, fields)
