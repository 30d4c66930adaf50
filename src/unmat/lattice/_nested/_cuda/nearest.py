"""The nearest lattice points."""

import torch
from torch import Tensor

from ...._runtime import Kernel, cdiv, kernel_variants
from .code import FEW_THREADS


@kernel_variants([(torch.float32, 8)], [(torch.float16, 8)])
def kernel(dtype: torch.dtype, dimension: int) -> Kernel:
    return Kernel(__file__, "nearest_points", ELEMENT=dtype, DIMENSION=dimension)


def nearest_points(x: Tensor) -> Tensor:
    points = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
    launch = kernel(x.dtype, x.shape[1]).bind(x.device, cdiv(len(x), FEW_THREADS), FEW_THREADS)
    launch(x=x.data_ptr(), points=points.data_ptr(), total=len(x))
    return points
