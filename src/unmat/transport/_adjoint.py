"""The linear system of implicit differentiation, solved by conjugate gradients without building it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._coupling import Coupling
from ._problem import COLUMNS, DEFAULT_TOLERANCE, PLAIN, ROWS, Settings, may_wait

STEPS_PER_WAIT = 4


def most_steps(settings: Settings, lines: int, waits: bool) -> int:
    """Bound the steps of conjugate gradients for so many unknowns."""
    steps = settings.max_iterations
    if not waits and not settings.quadratic:
        # Conjugate gradients take about the square root of the steps of a plain iteration. An
        # accelerated one solves harder problems.
        steps = min(steps, (3 if settings.update == PLAIN else 10) * math.isqrt(steps))
    return 10 + min(steps, 2 * lines)


def _inverse(values: Tensor) -> Tensor:
    return torch.where(values < 1e-300, 0, 1 / values)


def solve_adjoint(coupling: Coupling, right: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Solve ``[[diag(W 1), W], [Wᵀ, diag(Wᵀ 1)]] [α; β] = right``. Relaxed marginals add to the diagonal.

    α is eliminated. What is left is singular along (α + c, β − c), unless relaxed, so that direction
    is projected out of the residual. A plan that falls into parts has more such directions, and a
    damping at the size of rounding keeps them from growing.
    """
    settings, slopes = coupling.settings, coupling.slopes()
    rounding = coupling.shards.greatest_number(coupling.rounding)

    def multiply(side: int, vector: Tensor) -> Tensor:
        return coupling.joined(side, slopes(side, vector))

    stiffness = [1 + coupling.epsilon / settings.penalty(side) for side in (ROWS, COLUMNS)]
    row_inverse = _inverse(stiffness[ROWS] * multiply(ROWS, torch.ones_like(right[COLUMNS])))
    diagonal = stiffness[COLUMNS] * multiply(COLUMNS, torch.ones_like(right[ROWS]))
    inverse, gauge = _inverse(diagonal), diagonal * _inverse(diagonal.sum(1, keepdim=True))

    def dot(x: Tensor, y: Tensor) -> Tensor:
        return (x * y).sum(1, keepdim=True)

    def projected(residual: Tensor) -> Tensor:
        return residual - gauge * residual.sum(1, keepdim=True) if settings.relax is None else residual

    residual = projected(right[COLUMNS] - multiply(COLUMNS, right[ROWS] * row_inverse))
    beta, direction = torch.zeros_like(residual), residual * inverse
    size = dot(residual, direction)
    waits = may_wait(residual.device, settings)
    tolerance = 0 if settings.tolerance is None else min(settings.tolerance, DEFAULT_TOLERANCE)
    noise = (8 * rounding) ** 2 * dot(right[COLUMNS], right[COLUMNS] * inverse)
    enough = torch.maximum(tolerance**2 * size, noise)
    damped = diagonal * (1 + 8 * rounding)
    for at in range(most_steps(settings, min(coupling.shards.rows, coupling.problem.shape[2]), waits)):
        running = size > enough
        if waits and at % STEPS_PER_WAIT == 0 and not running.any():
            break
        image = damped * direction - multiply(COLUMNS, multiply(ROWS, direction) * row_inverse)
        curvature = dot(direction, image)
        running &= curvature > 0
        step = torch.where(running, size / curvature, 0)
        beta.addcmul_(step, direction)
        residual = projected(residual.addcmul_(step, image, value=-1))
        preconditioned = residual * inverse
        size, last_size = torch.where(running, dot(residual, preconditioned), 0), size
        direction = preconditioned.addcmul_(torch.where(running, size / last_size, 0), direction)
    return (right[ROWS] - multiply(ROWS, beta)) * row_inverse, beta
