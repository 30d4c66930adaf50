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


class _FirstOrder(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.subject = inputs[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        raise RuntimeError(
            f"Cannot differentiate twice through {ctx.subject}, which has only a first derivative. "
            "Detach its gradient to treat that as a constant."
        )


def first_order(name: str, gradient: Tensor, sources: Sequence[Tensor | None]) -> Tensor:
    """Return a backward pass's ``gradient``, made to raise if it is differentiated in its ``sources``.

    PyTorch's ``once_differentiable`` looks only at the upstream gradient, which a linear loss makes constant.
    """
    if not torch.is_grad_enabled():
        return gradient
    return _FirstOrder.apply(name, gradient, *[source for source in sources if source is not None])
