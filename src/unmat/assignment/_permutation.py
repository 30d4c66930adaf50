"""The optimal matching as a layer."""

import math
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_dense, checked_number
from .._runtime import Backend, first_order
from ._result import Status
from ._solve import solve


def permutation(
    cost: Tensor,
    *,
    maximize: bool = False,
    strength: float = 1.0,
    check: bool = True,
    backend: Backend | None = None,
) -> Tensor:
    """Return the optimal matching as a 0/1 matrix [..., N, M] of ``cost``'s dtype, with a gradient.

    The true gradient is zero almost everywhere. Instead, the backward pass solves again with costs
    ``cost + strength * grad`` and returns the change in the matching, over ``strength``
    (perturb-and-resolve, as in I-MLE; the signs are reversed when maximising). Choose ``strength``
    so that ``strength * grad`` is comparable to the differences between costs. A second derivative raises.

    ``maximize``, ``check`` and ``backend`` are those of ``solve``. With ``check=False``, an
    infeasible or invalid problem gives all zeros, and NaN gradients.

    Example:
        >>> permutation(torch.tensor([[2.0, 1.0], [1.0, 2.0]])).tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """
    check_dense("cost", cost)
    strength = checked_number("strength", strength, "a finite number above 0", above=0)
    with torch.no_grad():
        columns = solve(cost, maximize=maximize, check=check, backend=backend).columns
    return _PerturbAndResolve.apply(cost, columns, maximize, strength, backend)


def _as_matrix(columns: Tensor, cost: Tensor) -> Tensor:
    return (columns[..., None] == torch.arange(cost.shape[-1], device=cost.device)).to(cost.dtype)


class _PerturbAndResolve(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        cost: Tensor, columns: Tensor, maximize: bool, strength: float, backend: Backend | None
    ) -> Tensor:
        return _as_matrix(columns, cost)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        cost, columns, ctx.maximize, ctx.strength, ctx.backend = inputs
        ctx.save_for_backward(cost, columns)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        cost, columns = ctx.saved_tensors
        step = -ctx.strength if ctx.maximize else ctx.strength
        wide = torch.promote_types(cost.dtype, torch.float32)  # Half precision would round the step away.
        # An overflowed gradient must come out as NaN for a loss scaler to see, not forbid a pair.
        push = (step * grad.detach().to(wide)).nan_to_num(math.nan, math.nan, math.nan)
        again = solve(cost.detach().to(wide) + push, maximize=ctx.maximize, check=False, backend=ctx.backend)
        change = (_as_matrix(again.columns, cost) - _as_matrix(columns, cost)) / step
        failed = again.status[..., None, None] >= int(Status.INFEASIBLE)
        gradient = first_order("permutation", change.masked_fill(failed, math.nan), (cost, grad))
        return gradient, None, None, None, None
