"""The product with a sketch's matrix or its transpose, as a differentiable operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime import default_backend, define_linear_op, per_shape
from ._backend import backend_for
from ._layout import BLOCK_BITS, Layout, Product


@per_shape
def _prepared(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, *options: Any
) -> Callable[..., Tensor]:
    kind, input_dim, sketch_dim, skipped, width, lifts, backend, _ = options
    layout, prepare = Layout(kind, input_dim, sketch_dim), backend_for(backend, device).prepare
    product = Product(layout, lifts, tuple(shape[:-1]), skipped, width, dtype, device)
    return prepare(product) if shape.numel() and width else lambda x, *_: x.new_zeros(product.shape)


def _fake(x: Tensor, recipe: Tensor, *options: Any) -> Tensor:
    _, _, sketch_dim, _, width, transposed, _ = options
    return x.new_empty(*x.shape[:-1], width if transposed else sketch_dim)


@define_linear_op(
    "_sketch_multiply(Tensor x, Tensor recipe, int kind, SymInt input_dim, SymInt sketch_dim, SymInt offset, "
    "SymInt width, bool transposed, str? backend) -> Tensor",
    _fake,
)
def multiply(x: Tensor, recipe: Tensor, *options: Any) -> Tensor:
    """Multiply by ``width`` columns from ``offset``, or by their transpose."""
    kind, input_dim, sketch_dim, offset, width, lifts, backend = options
    product = _prepared(
        x.shape, x.dtype, x.device,
        kind, input_dim, sketch_dim, offset % (1 << BLOCK_BITS), width, lifts, backend, default_backend(),
    )  # fmt: skip
    return product(x.detach() if x.requires_grad else x, recipe, offset)
