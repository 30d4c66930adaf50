"""The product with a sketch's matrix or its transpose, as a differentiable operator."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import define_linear_op, without_autocast
from ._backend import backend_for
from ._layout import Layout


def _run(x: Tensor, recipe: Tensor, *options: Any) -> Tensor:
    kind, input_dim, sketch_dim, offset, width, transposed, backend = options
    multiply = backend_for(backend, x.device).multiply
    if not x.numel() or not width:
        return _fake(x, recipe, *options).zero_()
    x = x.detach() if x.requires_grad else x
    return multiply(x, recipe, Layout(kind, input_dim, sketch_dim), offset, width, transposed)


def _fake(x: Tensor, recipe: Tensor, *options: Any) -> Tensor:
    _, _, sketch_dim, _, width, transposed, _ = options
    return x.new_empty(*x.shape[:-1], width if transposed else sketch_dim)


def _batched(
    _: object, dims: tuple[Any, ...], x: Tensor, recipe: Tensor, *options: Any
) -> tuple[Tensor, int]:
    if dims[1] is None:
        return multiply(x.movedim(dims[0], 0), recipe, *options), 0
    recipes = recipe.unbind(dims[1])  # an ensemble of sketches, each with its own seed
    inputs = [x] * len(recipes) if dims[0] is None else x.unbind(dims[0])
    with without_autocast(x.device):
        return torch.stack([multiply(*pair, *options) for pair in zip(inputs, recipes, strict=True)]), 0


def _adjoint(*options: Any) -> tuple[Any, ...]:
    *same, transposed, backend = options
    return *same, not transposed, backend


# Multiplies by ``width`` columns from ``offset``, or by their transpose.
multiply = define_linear_op(
    "_sketch_multiply(Tensor x, Tensor recipe, int kind, SymInt input_dim, SymInt sketch_dim, SymInt offset, "
    "SymInt width, bool transposed, str? backend) -> Tensor",
    _run,
    _fake,
    vmap=_batched,
    adjoint=_adjoint,
)
