"""The weighted sum that ends a layer of experts."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._runtime import Kernel, allocator, cdiv, kernel_variants, per_shape
from .codebook import HALVES

_TYPES = (*HALVES, torch.float32)


@kernel_variants(sorted({(dtype, weight) for dtype in _TYPES for weight in (dtype, torch.float32)}, key=str))
def kernel(dtype: torch.dtype, weight: torch.dtype) -> Kernel:
    return Kernel(__file__, "combine_experts", ELEMENT=dtype, WEIGHT=weight)


@per_shape
def bind(
    shape: torch.Size, width: int, dtype: torch.dtype, weight: torch.dtype, device: torch.device
) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return the sum for contiguous outputs and weights of this ``shape``, or None if there is no kernel."""
    (tokens, top_k), parts = shape, cdiv(width, 1024)
    if dtype not in _TYPES or weight not in (dtype, torch.float32) or not tokens * parts:
        return None
    launch = kernel(dtype, weight).bind(device, tokens * parts, 128, top_k=top_k, width=width, parts=parts)
    new_result = allocator((tokens, width), dtype, device)

    def combine(outputs: Tensor, weights: Tensor) -> Tensor:
        y = new_result()
        launch.queue({"outputs": outputs.data_ptr(), "weights": weights.data_ptr(), "y": y.data_ptr()})
        return y

    return combine
