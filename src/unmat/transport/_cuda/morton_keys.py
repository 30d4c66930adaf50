"""An order of points in which neighbours are together."""

import math

import torch
from torch import Tensor

from ..._runtime import Kernel, address, cdiv, kernel_variants


@kernel_variants()
def kernel() -> Kernel:
    return Kernel(__file__, "morton_keys")


def morton_order(points: Tensor, weights: Tensor | None) -> Tensor:
    """Return the indices [B, N] that sort ``points`` [B, N, D], with those of weight 0 last."""
    (batch, lines, depth), points = points.shape, points.float().contiguous()
    if weights is None:
        lows, highs = points.aminmax(dim=1)
    else:
        is_out = weights[:, :, None] == 0
        lows, highs = (
            points.masked_fill(is_out, math.inf).amin(1),
            points.masked_fill(is_out, -math.inf).amax(1),
        )
    keys = points.new_empty(batch, lines, dtype=torch.int64)
    kernel().bind(points.device, cdiv(keys.numel(), 256), 256)(
        points=points.data_ptr(), weights=address(weights), lows=lows.data_ptr(), highs=highs.data_ptr(),
        keys=keys.data_ptr(), count=keys.numel(), lines=lines, depth=depth,
    )  # fmt: skip
    return keys.argsort(stable=True)
