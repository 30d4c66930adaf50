"""The lattice matrix on a GPU."""

import math

import torch
from torch import Tensor

from ..._runtime import per_shape
from .._format import Rotation
from . import cublas, gemm_int8, gemm_sm90
from .codebook import Product, Sizes
from .cublas import multiply_back
from .decode_tile import decode
from .distances_from_cosines import distances
from .encode_blocks import encode
from .rotate_vectors import rotate

__all__ = ["decode", "distances", "encode", "integer_products", "multiply", "multiply_back", "rotate"]

_FEW_ROWS = 32  # For more, decoding the other matrix is quicker than reading its codes again and again.


@per_shape
def _bind(
    shape: torch.Size, dtype: torch.dtype, codes: torch.Size, rotation: Rotation, device: torch.device
) -> Product:
    sizes = Sizes(tuple(shape[:-1]), math.prod(shape[:-1]), codes[0], codes[2], dtype, rotation, device)
    found = gemm_sm90.bind(sizes) or gemm_int8.bind(sizes)
    return found or (lambda x, codes, scales, bias: cublas.multiply(x, codes, scales, rotation, bias))


def multiply(x: Tensor, codes: Tensor, scales: Tensor, rotation: Rotation, bias: Tensor | None) -> Tensor:
    return _bind(x.shape, x.dtype, codes.shape, rotation, x.device)(x, codes, scales, bias)


def integer_products(a: Tensor, b: Tensor) -> Tensor:
    if len(a) > _FEW_ROWS:
        return cublas.integer_products(a, b)
    left, ones = decode(a, None, torch.float32), a.new_ones(len(b), dtype=torch.float32)
    return multiply(left, b, ones, Rotation(left.shape[1], 0, False), None)
