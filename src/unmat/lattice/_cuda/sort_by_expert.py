"""Deals pairs of token and expert into batches, for the products with a stack of experts."""

from ..._runtime import Kernel, Launch, kernel_variants
from .._backend import Sizes

MAX_EXPERTS = 8192


@kernel_variants()
def kernel() -> Kernel:
    return Kernel(__file__, "sort_by_expert")


def most_batches(sizes: Sizes, per_batch: int) -> int:
    """Each expert may leave its last batch nearly empty."""
    started = min(sizes.experts, sizes.vectors)
    return started + (sizes.vectors - started) // per_batch


def bind(sizes: Sizes, per_batch: int) -> Launch:
    """It is one block."""
    return kernel().bind(
        sizes.device, 1, 1024, 4 * sizes.experts, pairs=sizes.vectors, experts=sizes.experts,
        batches=most_batches(sizes, per_batch), per_batch=per_batch,
    )  # fmt: skip
