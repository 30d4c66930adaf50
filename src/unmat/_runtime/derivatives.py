"""Keeps autograd from silently dropping a derivative that an operator does not have."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .linear import may_be_differentiated
from .torch_compat import are_transforms_active


def needs_derivative(x: Tensor) -> bool:
    """Say whether a result must be linked to x. Inside ``vmap``, x hides that it requires a gradient."""
    return may_be_differentiated(x) or are_transforms_active()


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, value: Tensor, *sources: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        raise RuntimeError(ctx.message)


def without_derivative(message: str, value: Tensor, sources: Sequence[Tensor | None]) -> Tensor:
    """Return ``value``, made to raise if any of its ``sources`` needs a gradient from it."""
    wanting = [source for source in sources if source is not None and needs_derivative(source)]
    return _Refusal.apply(message, value, *wanting) if wanting else value


def first_order(name: str, gradient: Tensor, sources: Sequence[Tensor | None]) -> Tensor:
    """Return a backward pass's ``gradient``, made to raise if it is differentiated in its ``sources``.

    PyTorch's ``once_differentiable`` looks only at the upstream gradient, which a linear loss makes constant.
    """
    if not torch.is_grad_enabled():
        return gradient
    message = (
        f"Cannot differentiate twice through {name}, which has only a first derivative. "
        "Detach its gradient to treat that as a constant."
    )
    return _Refusal.apply(message, gradient, *[source for source in sources if source is not None])
