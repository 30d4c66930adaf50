"""The whole cost matrices of a batch of points."""

import torch
from torch import Tensor

from ..._core.costs import POWERS, whole_costs
from ..._runtime import FLOAT_TYPES, Kernel, cdiv, kernel_variants

# Past both, a matrix product is quicker.
MAX_DIMENSIONS, MAX_TERMS = 8, 1 << 28


@kernel_variants([(dtype,) for dtype in FLOAT_TYPES])
def kernel(dtype: torch.dtype) -> Kernel:
    return Kernel(__file__, "direct_costs", ELEMENT=dtype)


def costs_of(q: Tensor, k: Tensor, metric: str, *masks: Tensor | None) -> Tensor:
    """As ``whole_costs``."""
    (batch, n, dimensions), m = q.shape, k.shape[1]
    if metric == "cosine" or (dimensions > MAX_DIMENSIONS and batch * n * m * dimensions > MAX_TERMS):
        return whole_costs(q, k, metric, *masks)
    if q.dtype != k.dtype or q.dtype not in FLOAT_TYPES:
        q, k = q.double(), k.double()
    q, k, costs = q.contiguous(), k.contiguous(), q.new_empty(batch, n, m, dtype=torch.float64)
    source = kernel(q.dtype).constants
    blocks = batch * cdiv(n, source.SIDE) * cdiv(m, source.SIDE)
    kernel(q.dtype).bind(q.device, blocks, source.THREADS, source.SHARED_BYTES)(
        x=q.data_ptr(), y=k.data_ptr(), costs=costs.data_ptr(), n=n, m=m, dimensions=dimensions,
        power=POWERS[metric],
    )  # fmt: skip
    return costs
