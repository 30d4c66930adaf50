"""The products of two coded matrices."""

import torch
from torch import Tensor

from ..._runtime import Kernel, allocate, cdiv, kernel_variants
from .._format import BLOCK, Rotation
from . import cublas, prepare_queries, sweep
from .decode_tile import decode
from .sweep import SHAPES, Shape

# Past both, decoding the other matrix for cuBLAS is quicker than reading its codes again and again.
_FEW_ROWS, _NARROW = 256, 1024
_MAX_WIDTH = 100_000  # Beyond it, a sum could overflow 32 bits.


@kernel_variants(rare=zip((4, 3, 2), SHAPES, strict=True), usual=[])
def kernel(bits: int, shape: Shape) -> Kernel:
    return Kernel(__file__, "coded_products", **sweep.defines(bits, shape))


def coded_products(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Tensor:
    (rows, blocks, bits), count, device = b.shape, len(a), a.device
    unrotated, shape = Rotation(BLOCK * blocks, 0, False), sweep.shape_for(count)
    if (count > _FEW_ROWS and unrotated.width > _NARROW) or unrotated.width > _MAX_WIDTH:
        return cublas.integer_products(a, b).mul_(a_scales[:, None]).mul_(b_scales)
    left, products = decode(a, None, torch.float32), a_scales.new_empty(count, rows)
    digits, terms, rotated = allocate(
        device, *prepare_queries.buffer_bytes(shape.padded(count), unrotated)[:3]
    )
    queries, groups = dict(digits=digits.address, terms=terms.address), cdiv(rows, shape.group_rows)
    prepare_queries.bind(left.dtype, bits, device, count, shape.padded(count), unrotated)(
        **queries, rotated=rotated.address, x=left.data_ptr(), x_stride=left.shape[1], centre=0, metric=0,
        dealt=0, are_integers=True,
    )  # fmt: skip
    built = kernel(bits, shape)
    sweep.bind(built, shape, built.constants.SHARED_BYTES, device, count, groups, unrotated)(
        **queries, codes=b.data_ptr(), rows=rows, first_row=0, groups=groups, products=products.data_ptr(),
        query_scales=a_scales.data_ptr(), row_scales=b_scales.data_ptr(),
    )  # fmt: skip
    return products
