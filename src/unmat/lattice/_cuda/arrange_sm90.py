"""Rotates vectors and lays them out in float16 tiles, for ``gemm_sm90.cu``."""

import torch

from ..._runtime import Kernel, Launch, gpu, kernel_variants
from .._backend import Sizes
from .codebook import HALVES, spreading_bytes
from .rotate_vectors import rotation_fields


@kernel_variants([(dtype,) for dtype in HALVES])
def kernel(dtype: torch.dtype) -> Kernel:
    return Kernel(__file__, "arrange_vectors", ELEMENT=dtype)


def bind(sizes: Sizes, k_tiles: int, column_tiles: int) -> Launch:
    """Give each vector a block."""
    shape = sizes.vectors, 128, max(16, spreading_bytes(gpu.limits(sizes.device), sizes.vectors))
    fields = dict(rotation_fields(sizes.rotation), k_tiles=k_tiles, column_tiles=column_tiles)
    return kernel(sizes.dtype).bind(sizes.device, *shape, pdl=True, **fields)
