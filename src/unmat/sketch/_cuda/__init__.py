"""The sketches' products on a GPU."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._core.batches import as_vectors
from ..._runtime import allocator, gpu, per_shape
from .._layout import BLOCK_BITS, SEED_AT, SPARSE_SIGN, SRHT, Layout
from . import dense, entries, sparse, srht
from .product import Product


@per_shape
def _bind(
    layout: Layout,
    shape: torch.Size,
    dtype: torch.dtype,
    skipped: int,
    width: int,
    lifts: bool,
    device: torch.device,
) -> Callable[[Tensor, int, int], Tensor]:
    """Return the product, for x, the address of the seed, and the offset."""
    product = Product(layout, dtype, lifts, math.prod(shape[:-1]), skipped, width, device)
    if entries.suits(product):
        return lambda x, seed, offset: entries.multiply(x, seed, layout, offset, width, lifts)
    launch, partial_bytes, parts = {SRHT: srht.bind, SPARSE_SIGN: sparse.bind}.get(layout.kind, dense.bind)(
        product
    )
    new_result = allocator((*shape[:-1], width if lifts else layout.sketch_dim), dtype, device)
    new_scratch = allocator([partial_bytes + 4 * parts], torch.uint8, device)

    def multiply(x: Tensor, seed: int, offset: int) -> Tensor:
        (x, stride), y, partials = as_vectors(x), new_result(), 0
        if parts:
            scratch = new_scratch()
            gpu.clear_words(device, (partials := scratch.data_ptr()) + partial_bytes, parts)
        launch(
            seed=seed, offset=offset, source=x.data_ptr(), source_stride=stride, target=y.data_ptr(),
            partials=partials, arrivals=partials + partial_bytes,
        )  # fmt: skip
        return y

    return multiply


def multiply(x: Tensor, recipe: Tensor, layout: Layout, offset: int, width: int, lifts: bool) -> Tensor:
    product = _bind(layout, x.shape, x.dtype, offset % (1 << BLOCK_BITS), width, lifts, x.device)
    return product(x, recipe.data_ptr() + 8 * SEED_AT * recipe.stride()[0], offset)
