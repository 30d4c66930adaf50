"""The product with a sketch's matrix or its transpose, as a differentiable operator."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._runtime import backend as backends
from .._runtime.linear import define_linear_op
from .._runtime.precision import without_autocast
from ._layout import SEED_AT, Layout

implementation_for = functools.partial(backends.implementation_for, __name__)


def _run(
    x: Tensor,
    recipe: Tensor,
    kind: int,
    input_dim: int,
    sketch_dim: int,
    offset: int,
    width: int,
    transposed: bool,
    backend: str | None,
) -> Tensor:
    implementation = implementation_for(backend, x.device)
    shape = *x.shape[:-1], width if transposed else sketch_dim
    if not x.numel() or not width:
        return x.new_zeros(shape)
    # Each view takes microseconds, so none is made without need.
    x, is_matrix = x.detach() if x.requires_grad else x, x.dim() == 2
    rows = x if is_matrix else x.reshape(-1, x.shape[-1])
    arguments = rows, recipe[SEED_AT], Layout(kind, input_dim, sketch_dim), offset
    result = implementation.lift(*arguments, width) if transposed else implementation.project(*arguments)
    # Autograd would forbid changing a true view in place.
    return result if is_matrix else torch.ops.aten._unsafe_view.default(result, shape)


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
