"""The epilogue of a product by cuBLAS."""

import torch
from torch import Tensor

from ..._runtime import Kernel, address, cdiv, kernel_variants
from .codebook import HALVES


@kernel_variants([(dtype,) for dtype in (*HALVES, torch.float32)])
def kernel(dtype: torch.dtype) -> Kernel:
    return Kernel(__file__, "rescale_product", ELEMENT=dtype)


def rescale(y: Tensor, divisors: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    """Multiply by each vector's divisor and each output's scale, and add the bias, in place."""
    (vectors, outputs), parts = y.shape, cdiv(y.shape[1], 1024)
    launch = kernel(y.dtype).bind(y.device, vectors * parts, 128, outputs=outputs, parts=parts)
    launch(y=y.data_ptr(), divisors=divisors.data_ptr(), scales=address(scales), bias=address(bias))
    return y
