"""The barycenter's gradients, by implicit differentiation.

Plan s has rows h π, where π is the softmax of its potentials − C / ε. The upstream gradient is split into
a λ for each plan, whose weighted mean it is, such that λ − Pᵀ π λ / barycenter is the same for all plans.
"""

import torch
from torch import Tensor

from ._adjoint import STEPS_PER_WAIT, most_steps
from ._problem import DEFAULT_TOLERANCE, Settings, may_wait


def pull_back(
    cost: Tensor,
    histograms: Tensor,
    weights: Tensor,
    potentials: Tensor,
    upstream: Tensor,
    settings: Settings,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return those of the first three."""
    (batch, count, n), shares = histograms.shape, weights[:, :, None]
    softmaxes, exponents = cost.new_empty(batch, count, n, n), cost.double() / -settings.epsilon
    for at in range(count):
        softmaxes[:, at] = (potentials[:, at, None] + exponents).softmax(2)

    def times(vectors: Tensor, matrices: Tensor) -> Tensor:
        return (vectors[:, :, None].to(cost.dtype) @ matrices)[:, :, 0].double()

    arrivals = times(histograms, softmaxes)
    centre = (shares * arrivals).sum(1, keepdim=True)

    def response(split: Tensor) -> Tensor:
        returned = times(histograms * times(split, softmaxes.mT), softmaxes)
        return torch.where(arrivals > 1e-30, split - returned / arrivals, 0)

    def uneven(values: Tensor) -> Tensor:
        return values - (shares * values).sum(1, keepdim=True)

    def dot(x: Tensor, y: Tensor) -> Tensor:
        return (shares * centre * x * y).sum((1, 2), keepdim=True)

    # Conjugate gradients, on an upstream gradient of size 1 so that float32 holds it
    unit = upstream.abs().sum(1)[:, None, None].clamp(min=1e-300)
    split = (upstream[:, None] / unit).repeat(1, count, 1)
    direction = residual = -uneven(response(split))
    size, waits, rounding = (
        dot(residual, residual),
        may_wait(cost.device, settings),
        8 * torch.finfo(cost.dtype).eps,
    )
    tolerance = min(settings.tolerance or 0, DEFAULT_TOLERANCE)
    enough = torch.maximum(tolerance**2 * size, rounding**2 * dot(split, split))
    for at in range(most_steps(settings, count * n, waits)):
        running = size > enough
        if waits and at % STEPS_PER_WAIT == 0 and not running.any():
            break
        image = uneven(response(direction)) + rounding * direction
        running &= (curvature := dot(direction, image)) > 0
        step = torch.where(running, size / curvature, 0)
        split, residual = split + step * direction, residual - step * image
        size, last_size = torch.where(running, dot(residual, residual), 0), size
        direction = residual + torch.where(running, size / last_size, 0) * direction

    means, common = times(split, softmaxes.mT), centre * (shares * response(split)).sum(1, keepdim=True)
    of_cost, masses = torch.zeros_like(exponents), unit * shares * histograms / settings.epsilon
    for at in range(count):
        surprises = means[:, at, :, None] - split[:, at, None]
        of_cost += surprises.mul_(softmaxes[:, at]).mul_(masses[:, at, :, None]).sum(0)
    return of_cost.to(cost.dtype), unit * shares * means, -(unit * common * potentials).sum(2)
