"""The subsampled randomised Hadamard transform, and its transpose."""

import torch

from ..._core._cuda.hadamard_low import PADDED_BLOCK
from ..._runtime import Kernel, cdiv, gpu, kernel_variants
from .._layout import BLOCK_BITS, Product
from .product import DTYPES, Bound, best_cut, bind_pieces

_ROOMY_BYTES = 96 * 1024


@kernel_variants(
    usual=[(dtype, False, 16) for dtype in DTYPES],
    rare=[(torch.double, False, 8), (torch.half, True, 8), (torch.float, True, 16), (torch.double, True, 4)],
)
def kernel(dtype: torch.dtype, lifts: bool, warps: int) -> Kernel:
    return Kernel(__file__, "multiply_srht", ELEMENT=dtype, LIFTS=lifts, WARPS=warps)


def bind(product: Product) -> Bound:
    """Give each warp a piece of one vector's band."""
    layout, block, (_, multiprocessors, room, _) = product.layout, 1 << BLOCK_BITS, gpu.limits(product.device)
    warps = (64 if room >= _ROOMY_BYTES else 32) // product.real_bytes
    chosen = kernel(product.dtype, product.lifts, warps)
    tiles = product.vectors * (1 if product.lifts else layout.bands)
    most_tabled = chosen.constants.MOST_TABLED
    steps = cdiv(product.skipped + product.width, block)
    cut = best_cut(tiles, steps, multiprocessors * warps, 1 if product.lifts else 3, 3)
    busy = min(warps, cdiv(tiles * cut[0], multiprocessors))
    blocks = min(multiprocessors, cdiv(tiles * cut[0], busy))
    shape = blocks, 32 * warps, warps * PADDED_BLOCK * product.real_bytes + 2 * block + 256 * most_tabled
    tabled = steps if layout.bands == 1 and steps <= most_tabled and product.vectors >= 4 * blocks else 0
    own = dict(shuffled_bits=min(layout.order_bits, BLOCK_BITS), tabled=tabled, busy_warps=busy)
    return bind_pieces(product, chosen, shape, cut, 0 if product.lifts else tiles, block, **own)
