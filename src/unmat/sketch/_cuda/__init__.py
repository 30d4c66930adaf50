"""The sketches' products on a GPU."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..._core.batches import as_vectors
from ..._runtime import allocator, gpu
from .._layout import SPARSE_SIGN, SRHT, Product
from . import dense, entries, sparse, srht
from .product import seed_address


def prepare(product: Product) -> Callable[[Tensor, Tensor, int], Tensor]:
    if entries.suits(product):
        return functools.partial(entries.multiply, product=product)
    bind = {SRHT: srht.bind, SPARSE_SIGN: sparse.bind}.get(product.layout.kind, dense.bind)
    (launch, partial_bytes, parts), device = bind(product), product.device
    new_result = allocator(product.shape, product.dtype, device)
    new_scratch = allocator([partial_bytes + 4 * parts], torch.uint8, device)

    def multiply(x: Tensor, recipe: Tensor, offset: int) -> Tensor:
        (x, stride), y, partials = as_vectors(x), new_result(), 0
        if parts:
            scratch = new_scratch()
            gpu.clear_words(device, (partials := scratch.data_ptr()) + partial_bytes, parts)
        launch.queue({
            "seed": seed_address(recipe), "offset": offset, "source": x.data_ptr(), "source_stride": stride,
            "target": y.data_ptr(), "partials": partials, "arrivals": partials + partial_bytes,
        })  # fmt: skip
        return y

    return multiply
