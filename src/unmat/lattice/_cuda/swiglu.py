"""The usual gate between an expert's two products."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._runtime import Kernel, allocator, cdiv, kernel_variants, per_shape
from .codebook import HALVES

_TYPES = (*HALVES, torch.float32)


@kernel_variants([(dtype,) for dtype in _TYPES])
def kernel(dtype: torch.dtype) -> Kernel:
    return Kernel(__file__, "swiglu", ELEMENT=dtype)


@per_shape
def bind(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Callable[[Tensor], Tensor] | None:
    """Return it for a contiguous input of this ``shape``, or None if there is no kernel."""
    rows, (width, is_odd) = shape[0], divmod(shape[1], 2)
    if dtype not in _TYPES or is_odd or not rows * width:
        return None
    parts, new_result = cdiv(width, 1024), allocator((rows, width), dtype, device)
    launch = kernel(dtype).bind(device, rows * parts, 128, width=width, parts=parts)

    def gate(both: Tensor) -> Tensor:
        launch.queue({"both": both.data_ptr(), "y": (y := new_result()).data_ptr()})
        return y

    return gate
