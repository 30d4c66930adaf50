"""The sketches' products on a GPU."""

import math

import torch
from torch import Tensor

from ..._core.batches import as_vectors
from ..._runtime import gpu
from ..._runtime.launch import per_shape
from .._layout import BLOCK_BITS, SEED_AT, SPARSE_SIGN, SRHT, Layout
from . import dense, entries, sparse, srht
from .product import Bound, Product


@per_shape
def _bind(
    layout: Layout,
    shape: torch.Size,
    dtype: torch.dtype,
    skipped: int,
    width: int,
    lifts: bool,
    device: torch.device,
) -> tuple[Bound | None, tuple[int, ...]]:
    """Return the launch, or None to leave the product to cuBLAS, and the result's shape."""
    product = Product(layout, dtype, lifts, math.prod(shape[:-1]), skipped, width, device)
    bind = {SRHT: srht.bind, SPARSE_SIGN: sparse.bind}.get(layout.kind, dense.bind)
    return None if entries.suits(product) else bind(product), (
        *shape[:-1],
        width if lifts else layout.sketch_dim,
    )


def multiply(x: Tensor, recipe: Tensor, layout: Layout, offset: int, width: int, lifts: bool) -> Tensor:
    seed, device = recipe.data_ptr() + 8 * SEED_AT * recipe.stride(0), x.device
    bound, shape = _bind(layout, x.shape, x.dtype, offset % (1 << BLOCK_BITS), width, lifts, device)
    if bound is None:
        return entries.multiply(x, seed, layout, offset, width, lifts)
    (launch, partial_bytes, parts), (x, stride), y = bound, as_vectors(x), x.new_empty(*shape)
    partials = arrivals = 0
    if parts:
        scratch = recipe.new_empty(partial_bytes // 8 + parts)
        gpu.clear_words(device, arrivals := (partials := scratch.data_ptr()) + partial_bytes, parts)
    launch(
        seed=seed, offset=offset, source=x.data_ptr(), source_stride=stride, target=y.data_ptr(),
        partials=partials, arrivals=arrivals,
    )  # fmt: skip
    return y
