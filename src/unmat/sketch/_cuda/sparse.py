"""The sparse sign sketch, and its transpose."""

import torch

from ..._runtime import Kernel, cdiv, gpu, kernel_variants
from .._layout import Product
from .product import DTYPES, Bound, best_cut, bind_pieces

_WARPS, _STEP, _LEAST_SLOTS = 24, 128, 512
_LIFT_THREADS, _LIFT_VECTORS = 256, 32


@kernel_variants([(dtype, False, 4, 9) for dtype in DTYPES], [(torch.float64, True, 1, 9)])
def kernel(dtype: torch.dtype, lifts: bool, together: int, slot_bits: int) -> Kernel:
    """A projecting warp takes ``together`` vectors."""
    name = "lift_sparse" if lifts else "project_sparse"
    return Kernel(__file__, name, ELEMENT=dtype, TOGETHER=together, SLOT_BITS=slot_bits)


def bind(product: Product) -> Bound:
    """To lift, a thread takes a column. To project, a warp sums some rows in shared memory."""
    _, multiprocessors, shared_bytes, _ = gpu.limits(product.device)
    if product.lifts:
        across = cdiv(product.width, _LIFT_THREADS)
        span = max(1, min(_LIFT_VECTORS, across * product.vectors // (8 * multiprocessors)))
        shape = across * cdiv(product.vectors, span), _LIFT_THREADS, 128
        return bind_pieces(product, kernel(product.dtype, True, 1, 9), shape, (1, span), 0, 0, slots=0)
    bands, real_bytes = product.layout.bands, product.real_bytes
    height, most_slots = cdiv(product.layout.sketch_dim, bands), shared_bytes // (8 * real_bytes)
    wanted = max(_LEAST_SLOTS, height + -height % 4)
    together = 16 // real_bytes if product.vectors > 1 and wanted * 16 // real_bytes <= most_slots else 1
    slots = min(wanted, most_slots // 4 * 4)
    room = slots * together * real_bytes
    most_warps = min(_WARPS, shared_bytes // room)
    tiles = cdiv(product.vectors, together) * bands * cdiv(height, slots)
    cut = best_cut(tiles, cdiv(product.width, _STEP), multiprocessors * most_warps, slots // 128, 1)
    warps = min(most_warps, cdiv(tiles * cut[0], multiprocessors))
    shape = min(multiprocessors, cdiv(tiles * cut[0], warps)), 32 * warps, warps * room
    chosen = kernel(product.dtype, False, together, 9 if slots == _LEAST_SLOTS else 13)
    return bind_pieces(product, chosen, shape, cut, tiles, slots * together, slots=slots)
