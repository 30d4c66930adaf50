"""Writes out a tile of the matrix."""

import torch
from torch import Tensor

from ..._runtime import FLOAT_TYPES, Kernel, address, cdiv, kernel_variants
from .._format import BLOCK
from .codebook import code_defines


@kernel_variants([(dtype, 4) for dtype in FLOAT_TYPES], [(torch.bfloat16, 3)])
def kernel(dtype: torch.dtype, bits: int) -> Kernel:
    return Kernel(__file__, "decode_tile", ELEMENT=dtype, **code_defines(bits))


def decode(codes: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    rows, blocks, bits = codes.shape
    tile, chosen = codes.new_empty(rows, BLOCK * blocks, dtype=dtype), kernel(dtype, bits)
    threads, items = chosen.constants.THREADS, chosen.constants.ITEMS
    shape = cdiv(rows * blocks, threads * items), threads, 4 * 256
    launch = chosen.bind(codes.device, *shape, rows=rows, blocks=blocks)
    launch(codes=codes.data_ptr(), row_bytes=codes.stride(0), scales=address(scales), tile=tile.data_ptr())
    return tile
