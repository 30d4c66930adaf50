"""The lattice matrix on a GPU."""

from ..._runtime import per_shape
from .._backend import Product, Sizes, one_by_one
from . import cublas, gemm_int8, gemm_sm90
from .coded_products import coded_products
from .combine_experts import bind as bind_combination
from .cublas import multiply_back
from .decode_tile import decode
from .encode_blocks import encode
from .rotate_vectors import rotate
from .searches import search
from .sort_by_expert import MAX_EXPERTS
from .swiglu import bind as bind_swiglu

__all__ = [
    "bind_combination",
    "bind_swiglu",
    "coded_products",
    "decode",
    "encode",
    "multiply_back",
    "prepare",
    "rotate",
    "search",
]


@per_shape
def prepare(sizes: Sizes) -> Product:
    if sizes.experts > MAX_EXPERTS:
        return one_by_one(sizes, cublas.multiply)
    found = None if gemm_int8.is_one_launch(sizes) else gemm_sm90.bind(sizes)
    return found or gemm_int8.bind(sizes) or one_by_one(sizes, cublas.multiply)
