"""The objective of small stored costs on a GPU, whose gradient is made at once.

There, autograd goes backward in another thread, where the same Python takes three times as long.
"""

from typing import Any

import torch
from torch import Tensor

from .._runtime import PLAIN_TENSORS, first_order, is_watched, needs_derivative
from . import _readings
from ._backend import backend_for
from ._prepared import Prepared
from ._problem import Problem, Settings

_MAX_COSTS = 1 << 24  # With more, the GPU takes longer than the host.


def suits_early_plan(problem: Problem) -> bool:
    """Say whether only the costs need a gradient. A 16-bit one would underflow before the loss is scaled."""
    cost, second, a, b, scales = problem
    if is_watched() or second is not None or type(cost) not in PLAIN_TENSORS:
        return False
    if not (cost.requires_grad and cost.is_cuda and torch.is_grad_enabled()):
        return False
    if cost.dtype.itemsize < 4 or cost.is_neg() or not 0 < cost.numel() <= _MAX_COSTS:
        return False
    return a is scales is None or not any(needs_derivative(x) for x in (a, b, scales) if x is not None)


class EarlyPlan(torch.autograd.Function):
    """Returns the objective in the costs' dtype."""

    @staticmethod
    def forward(
        ctx: Any, cost: Tensor, solution: tuple[Problem, Tensor, Settings, Prepared | None]
    ) -> Tensor:
        problem, packed, settings, prepared = solution
        if prepared and problem.a is None and settings.relax is None and not settings.quadratic:
            value, plan = prepared.objective_and_plan(cost, packed)
        else:
            backend: Any = backend_for(settings.backend, cost.device)
            coupling = backend.coupling(problem, packed, settings, "plan")
            plan = coupling.matrix(True, None, cost.dtype)
            value = _readings.read(coupling, None, "objective").to(cost.dtype)
        ctx.save_for_backward(cost, plan)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        cost, plan = ctx.saved_tensors
        return first_order("a Transport", plan, [cost]) * upstream.view(-1, 1, 1), None
