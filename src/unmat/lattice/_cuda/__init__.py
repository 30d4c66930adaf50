"""The lattice matrix on a GPU."""

import torch
from torch import Tensor

from ..._runtime import per_shape
from .._backend import Product, Sizes, one_by_one
from .._format import Rotation
from . import cublas, gemm_int8, gemm_sm90
from .combine_experts import bind as bind_combination
from .cublas import multiply_back
from .decode_tile import decode
from .distances_from_cosines import distances
from .encode_blocks import encode
from .rotate_vectors import rotate
from .sort_by_expert import MAX_EXPERTS
from .swiglu import bind as bind_swiglu

__all__ = [
    "bind_combination",
    "bind_swiglu",
    "decode",
    "distances",
    "encode",
    "integer_products",
    "multiply_back",
    "prepare",
    "rotate",
]

_FEW_ROWS = 32  # For more, decoding the other matrix is quicker than reading its codes again and again.


@per_shape
def prepare(sizes: Sizes) -> Product:
    if sizes.experts > MAX_EXPERTS:
        return one_by_one(sizes, cublas.multiply)
    found = None if gemm_int8.is_one_launch(sizes) else gemm_sm90.bind(sizes)
    return found or gemm_int8.bind(sizes) or one_by_one(sizes, cublas.multiply)


def integer_products(a: Tensor, b: Tensor) -> Tensor:
    if len(a) > _FEW_ROWS:
        return cublas.integer_products(a, b)
    left, ones = decode(a, None, torch.float32), a.new_ones(len(b), dtype=torch.float32)
    unrotated = Rotation(left.shape[1], 0, False)
    sizes = Sizes((len(a),), len(a), (len(b),), b.shape[2], left.dtype, unrotated, a.device)
    return prepare(sizes)(left, [(b, ones, None)], None)[0]
