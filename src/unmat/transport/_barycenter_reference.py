"""The barycenter's loop in plain PyTorch (Benamou et al. 2015), with Sinkhorn's momentum.

Potentials [B, S, N] are in units of ε, and their weighted sum is 0.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._adjoint import STEPS_PER_WAIT
from ._annealing import OVERSHOOT, judge_round
from ._problem import ACCELERATED, PLAIN, Problem, Settings, may_wait

Solution = tuple[Tensor, Tensor, Tensor]  # the barycenters, the potentials and the errors


def barycenter(
    solve: Callable[[Problem, Tensor, Settings], Tensor], cost: Tensor, histograms: Tensor, weights: Tensor,
    settings: Settings,
) -> Solution:  # fmt: skip
    """One round of a backend's Sinkhorn, to columns of weight 1, gives the sums that a round here needs."""
    (batch, count, n), shares, epsilon = histograms.shape, weights[:, :, None], settings.epsilon
    plans = Problem(
        cost.expand(batch * count, n, n),
        None,
        histograms.flatten(0, 1),
        histograms.new_ones(batch * count, n),
    )
    one_round = settings._replace(max_iterations=1, tolerance=None, update=PLAIN)
    potentials, push = torch.zeros_like(histograms), torch.zeros_like(histograms)
    last_errors = weights.new_full((batch, 1, 1), math.inf)
    pushes, waits = last_errors < 0, may_wait(cost.device, settings)
    for at in range(settings.max_iterations + 1):
        replies = solve(plans, pad(epsilon * potentials.flatten(0, 1), (n, 2)), one_round)[:, n:-2].view_as(
            push
        )
        sums = replies / -epsilon  # the logs of the plans' column sums, less their potentials
        log_centre = (shares * sums).sum(1, keepdim=True)
        centre = log_centre.exp()
        errors = ((potentials + sums).exp() - centre).abs().sum(2, keepdim=True).amax(1, keepdim=True)
        running = errors > (-1 if settings.tolerance is None else settings.tolerance)
        if at == settings.max_iterations or (waits and at % STEPS_PER_WAIT == 0 and not running.any()):
            break
        proposal = log_centre - sums
        if settings.update == ACCELERATED:
            pull, taken_back = proposal - potentials, potentials - push
            pull = pull / pull.abs().amax(1, keepdim=True).clamp(min=1)  # which keeps its weighted sum
            is_setback, is_slow = judge_round(errors, last_errors, pushes)
            pushes = is_slow & ((shares * centre * pull * (push + pull)).sum((1, 2), keepdim=True) > 0)
            push = torch.where(pushes, push + (1 + OVERSHOOT) * pull, 0)
            proposal = torch.where(is_setback, taken_back, proposal + push)
            last_errors = torch.where(is_setback, last_errors, errors)
        potentials = torch.where(running, proposal, potentials)
    return log_centre[:, 0].softmax(1), potentials, errors[:, 0, 0]
