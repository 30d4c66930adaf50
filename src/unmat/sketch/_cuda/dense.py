"""Gaussian and Rademacher products on Tensor Cores, for any type but float64."""

import itertools

import torch

from ..._runtime import Kernel, cdiv, gpu, kernel_variants
from .._layout import GAUSSIAN, RADEMACHER, Product
from .product import DTYPES, Bound, best_cut, bind_pieces, kind_defines, needs_tf32

_KINDS = list(itertools.product((GAUSSIAN, RADEMACHER), DTYPES))


@kernel_variants(
    usual=[(*one, False, 4, on_hopper) for one in _KINDS for on_hopper in (False, True)],
    rare=[
        (kind, dtype, True, 1 if dtype == narrow else 4, on_hopper)
        for kind, dtype in _KINDS
        for on_hopper, narrow in ((False, torch.float16), (True, torch.float32))
    ],
)
def kernel(kind: int, dtype: torch.dtype, lifts: bool, octets: int, on_hopper: bool) -> Kernel:
    """Its blocks take 8 × ``octets`` vectors."""
    operand = "TensorFloat" if needs_tf32(kind, dtype) else dtype
    defines = dict(ELEMENT=dtype, OPERAND=operand, LIFTS=lifts, OCTETS=octets, ON_HOPPER=on_hopper)
    return Kernel(__file__, "multiply_dense", on_hopper, **defines, **kind_defines(kind)).from_ampere_on()


def bind(product: Product) -> Bound:
    """Share the product out among blocks that each take some lines of the matrix."""
    kind, dtype, octets = product.layout.kind, product.dtype, 1 if product.vectors <= 8 else 4
    limits = gpu.limits(product.device)
    sizes = product.layout.sketch_dim, product.skipped % 8 + product.width
    chosen = kernel(kind, dtype, product.lifts, octets, gpu.is_hopper(product.device))
    warps, warp_lines = chosen.constants.WARPS, chosen.constants.WARP_LINES
    lines, depths = sizes[::-1] if product.lifts else sizes
    stage_depth = 256 // dtype.itemsize if needs_tf32(kind, dtype) else 256
    shared_bytes = 2 * (4096 * octets + 4 * stage_depth) + (2**16 if kind == GAUSSIAN else 16)
    workers = limits.multiprocessors * min(2 if octets == 1 else 1, limits.shared_bytes // shared_bytes)
    tiles = cdiv(lines, warps * warp_lines) * cdiv(product.vectors, 8 * octets)
    cut = best_cut(tiles, cdiv(depths, stage_depth), workers, 2, 3)
    shape = min(tiles * cut[0], workers), 32 * warps, shared_bytes
    return bind_pieces(product, chosen, shape, cut, tiles * warps, warp_lines * 8 * octets)
