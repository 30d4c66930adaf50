"""Both solvers in plain PyTorch.

The loops see the costs only through one function that totals every row or every column, so tiles of costs
run the same loops with their own. The kernels take the same steps.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._core.costs import paired_costs
from . import _annealing, _barycenter_reference
from ._coupling import coupling
from ._problem import ACCELERATED, COLUMNS, ROWS, SYMMETRIC, Problem, Settings, may_wait, pack, potentials
from ._retry import solve_with_retry
from ._route_reference import route
from ._shards import REACH, Shards, needs_new_shifts

__all__ = ["barycenter", "coupling", "route", "solve", "solve_shard"]

# (side, bias, ε [B, 1]) -> ε log Σ exp((bias − cost) / ε) along each line of that side
SoftMaximum = Callable[[int, Tensor, Tensor], Tensor]
# (side, potential, bias, margin) -> of each line's slacks, potential + bias − cost: the sum of the
# positive ones, how many are above −margin, and the greatest
SlackTotals = Callable[[int, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]

# A slope this slight is level ground, so that its rounding does not decide the next step.
_LEVEL = 1e-12


def solve(problem: Problem, start: Tensor | None, settings: Settings) -> Tensor:
    """Build the whole float64 matrix, and solve."""
    return solve_with_retry(_solve_once, problem, start, settings)


def _solve_once(problem: Problem, start: Tensor | None, settings: Settings) -> Tensor:
    cost = _whole_costs(problem, settings)
    if settings.quadratic:
        return dual_ascent(dense_slack_totals(cost), problem, start, settings)
    return sinkhorn(dense_soft_maximum(cost), problem, start, settings)


barycenter = functools.partial(_barycenter_reference.barycenter, solve)


def solve_shard(problem: Problem, start: Tensor | None, settings: Settings, shards: Shards) -> Tensor:
    """Build the matrix of a process's rows, and run Sinkhorn on it."""
    totals = dense_soft_maximum(_whole_costs(problem, settings))
    return sinkhorn_of_shard(totals, problem, start, settings, shards)


def _whole_costs(problem: Problem, settings: Settings) -> Tensor:
    if problem.second is None:
        cost = problem.first.double()
    else:
        q, k = (side.nan_to_num(math.nan, math.nan, math.nan) for side in (problem.first, problem.second))
        cost = torch.stack([paired_costs(row[:, None], k, settings.metric) for row in q.unbind(1)], 1)
    a, b = problem.weights()
    is_live = (a != 0)[:, :, None] & (b != 0)[:, None]
    return torch.where(is_live, -cost if settings.maximize else cost, math.inf)


def dense_soft_maximum(cost: Tensor) -> SoftMaximum:
    """Total the lines of ``cost`` [B, N, M] for Sinkhorn."""

    def soft_maximum(side: int, bias: Tensor, epsilon: Tensor) -> Tensor:
        lines = cost if side == ROWS else cost.mT
        return epsilon * ((bias[:, None] - lines) / epsilon[:, None]).logsumexp(2)

    return soft_maximum


def dense_slack_totals(cost: Tensor) -> SlackTotals:
    """Total the lines of ``cost`` [B, N, M] for dual ascent, in its dtype."""

    def slack_totals(side: int, own: Tensor, bias: Tensor, margin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own, bias, margin = (vector.to(cost.dtype) for vector in (own, bias, margin))
        slack = own[:, :, None] + bias[:, None] - (cost if side == ROWS else cost.mT)
        return slack.relu().sum(2), (slack > -margin[:, :, None]).sum(2), slack.amax(2)

    return slack_totals


class _Run:
    """A batch on its way: each problem's result is kept from the round in which it ends."""

    def __init__(self, problem: Problem, start: Tensor | None, settings: Settings) -> None:
        self.settings, (a, b) = settings, problem.weights()
        self.scales = a.new_ones(len(a), 1) if problem.scales is None else problem.scales[:, None]
        self.level, self.age, self.has_cooled = a.new_zeros(3, len(a))
        self.weights = [torch.where((w >= 0) & (w < math.inf), w, math.nan) for w in (a, b)]
        self.live = [a != 0, b != 0]
        of_a, of_b = (weights.sum(1) for weights in self.weights)
        # Rows that keep their constraint cannot send their mass nowhere.
        is_stranded = (of_b == 0) & (of_a > 0) & (settings.penalty(ROWS) == math.inf)
        self.mass = torch.where(is_stranded, math.nan, of_b + 0 * of_a)
        self.result = a.new_zeros(len(a), a.shape[1] + b.shape[1] + 2)
        self.running = torch.ones_like(self.mass, dtype=torch.bool)
        given = potentials(self.result if start is None else start.nan_to_num(0, 0, 0), a.shape[1])
        self.start = [torch.where(live, value, 0) for live, value in zip(self.live, given, strict=True)]

    def relative(self, error: Tensor) -> Tensor:
        return torch.where(self.mass == 0, 0, error / self.mass)

    def epsilon(self, of_stage: float) -> Tensor:
        return of_stage * self.scales * _annealing.COOLING ** self.level[:, None]

    def anneal(self, at: int, error: Tensor, is_slow: Tensor | bool = True) -> Tensor:
        """End round ``at``, and return which problems stay at their ε."""
        settings, self.age = self.settings, self.age + 1
        change = _annealing.change_of_level(
            self.level, self.age, (self.has_cooled == 0) & is_slow, error, settings.tolerance or 0.0,
            settings.max_iterations - at, settings.quadratic,
        )  # fmt: skip
        self.level, self.age = self.level + change, self.age * (change == 0)
        self.has_cooled = self.has_cooled + (change < 0)
        return change == 0

    def rounding(self, f: Tensor, g: Tensor) -> Tensor:
        """Return the share of Sinkhorn's mass that the rounding of the potentials can misplace."""
        values, weights, penalty = torch.cat([f, g], 1), torch.cat(self.weights, 1), self.settings.penalty
        kept = torch.cat([-f / penalty(ROWS), -g / penalty(COLUMNS)], 1).clamp(max=0).exp()
        rounding = (values.abs() * (2.0**-53 / self.epsilon(self.settings.epsilon))).clamp(max=1)
        return self.relative((weights * kept * rounding).sum(1))

    def reached(self, error: Tensor, may_stop: int) -> Tensor:
        tolerance = self.settings.tolerance
        return (error <= (tolerance if may_stop and tolerance is not None else -1)) & (self.level == 0)

    def ends(self, at: int, reached: Tensor, f: Tensor, g: Tensor, error: Tensor) -> bool:
        """Record the problems that end in round ``at``, and say whether the loop can stop."""
        last = at == self.settings.max_iterations
        ending = self.running if last else self.running & (reached | error.isnan())
        if error.is_cpu and not ending.any():
            return False
        if not self.settings.quadratic:  # A smaller error proves nothing.
            error = torch.maximum(error, self.rounding(f, g))
        self.result = torch.where(ending[:, None], pack(f, g, error, torch.full_like(error, at)), self.result)
        self.running = self.running & ~ending
        asks = error.is_cpu or (at % 4 == 3 and may_wait(error.device, self.settings))
        return last or (asks and not self.running.any())


def sinkhorn(soft_maximum: SoftMaximum, problem: Problem, start: Tensor | None, settings: Settings) -> Tensor:
    """Balance the rows and the columns in turn, in the log domain (Cuturi 2013; Chizat et al. 2018)."""
    run = _Run(problem, start, settings)
    log_weights, b = [weights.log() for weights in run.weights], run.weights[COLUMNS]

    def best_reply(side: int, other: Tensor, epsilon: Tensor) -> Tensor:
        bias = torch.where(other == math.inf, -math.inf, other + epsilon * log_weights[1 - side])
        balancing, relax = -soft_maximum(side, bias, epsilon), settings.penalty(side)
        if relax == math.inf:  # A line that can reach no other is infeasible.
            return torch.where(run.live[side], balancing + 0 * balancing, 0)
        return torch.where(run.live[side], balancing / (1 + epsilon / relax), 0)

    g, push, last_error = run.start[COLUMNS], torch.zeros_like(b), torch.full_like(run.mass, math.inf)
    pushes = ~run.running
    for at, _, may_stop, of_stage, _ in settings.rounds():
        epsilon = run.epsilon(of_stage)
        f = best_reply(ROWS, g, epsilon)
        next_g, inverse_unit = best_reply(COLUMNS, f, epsilon), 1 / epsilon + 1 / settings.penalty(COLUMNS)
        # A column's sum over what it should be, less 1
        excess = torch.where(next_g == g, 0, (g - next_g) * inverse_unit).clamp(max=80).expm1()
        error = run.relative((b * excess.abs()).sum(1))
        if run.ends(at, run.reached(error, may_stop), f, g, error):
            break
        if settings.update == SYMMETRIC:  # two steps halfway to the best reply (Feydy et al. 2019)
            next_g = (g + 2 * f + next_g) / 4
        elif settings.relax is not None:
            next_g = next_g - _translation(b, g, next_g, epsilon, settings)
        if settings.update == ACCELERATED:  # momentum, dropped when it points downhill (Kim and Fessler 2018)
            is_setback, is_slow = _annealing.judge_round(error, last_error, pushes)
            pull, taken_back = -excess.clamp(max=_annealing.MOST_PULL), g - push / inverse_unit
            is_uphill = (b * pull * (push + pull)).sum(1) > 0
            pushes = run.anneal(at, error, is_slow) & is_slow & is_uphill & (error < _annealing.MOST_ERROR)
            push = torch.where(pushes[:, None], push + (1 + _annealing.OVERSHOOT) * pull, 0)
            next_g = torch.where(is_setback[:, None], taken_back, next_g + push / inverse_unit)
            last_error = torch.where(is_setback, last_error, error)
        g = torch.where(run.live[COLUMNS], next_g, 0)
    return run.result


def _translation(b: Tensor, g: Tensor, next_g: Tensor, epsilon: Tensor, settings: Settings) -> Tensor:
    """Return the best c in (f + c, g − c), which takes relax / ε rounds to find (Séjourné et al. 2022)."""
    relax = settings.penalty(COLUMNS)
    moved = torch.where(next_g == math.inf, 0, b * ((g - next_g) / epsilon - next_g / relax).exp())
    gap = (moved.sum(1) / (b * (-next_g / relax).exp()).sum(1)).log()
    gap = torch.where(gap.abs() > 1e-14, gap, 0).nan_to_num(
        0, 0, 0
    )  # One that is only rounding is left alone.
    return gap[:, None] / (1 / settings.penalty(ROWS) + 1 / relax)


def sinkhorn_of_shard(
    own: SoftMaximum, problem: Problem, start: Tensor | None, settings: Settings, shards: Shards
) -> Tensor:
    """Run that loop, with each column's total completed over all ranks' rows."""
    at, log_b = 0, problem.weights()[COLUMNS].log()
    guess = log_b

    def joined(side: int, bias: Tensor, epsilon: Tensor) -> Tensor:
        nonlocal at, guess
        part = own(side, bias, epsilon)
        if side == ROWS:
            guess = epsilon * log_b - bias  # −g
            return part
        is_new = needs_new_shifts(at, settings)
        shifts = (shards.greatest(part.clone()) if is_new else guess).nan_to_num(0, 0, 0)
        reach = math.inf if is_new else REACH
        terms = (part - shifts).div_(epsilon).clamp_(-reach, reach).exp_()
        terms.masked_fill_(bias.isnan().any(1, keepdim=True), math.nan)
        at += 1
        return shifts + epsilon * shards.total(terms).log_()

    return sinkhorn(joined, problem, start, settings)


def dual_ascent(
    slack_totals: SlackTotals, problem: Problem, start: Tensor | None, settings: Settings
) -> Tensor:
    """Maximise the dual of Blondel et al. (2018) by safe Newton steps on each line, with momentum."""
    run = _Run(problem, start, settings)
    # Each line's margin, as a share of the sum that its positive slacks should have
    reach = [(1 / run.live[1 - side].sum(1, keepdim=True).clamp(min=1).double()) for side in (ROWS, COLUMNS)]

    def step(side: int, own: Tensor, other: Tensor, epsilon: Tensor, cold: bool) -> tuple[Tensor, Tensor]:
        wanted = epsilon * run.weights[side]
        margin = reach[side] * wanted
        total, count, top = slack_totals(side, own, torch.where(run.live[1 - side], other, -math.inf), margin)
        shortfall = wanted - total + 0 * top  # NaN for a line that can reach no other
        move = margin - top
        if not cold:
            # No slack outside the margin turns positive in a move of at most the margin, so the
            # count bounds the slope and the move cannot overshoot.
            newton = torch.minimum(torch.minimum(shortfall / count, wanted - top), margin)
            move = torch.where(count == 0, move, newton)
            least = 0.5 / count.clamp(min=1).double()
            reach[side] = torch.maximum(least, 2 * move.abs() / wanted).clamp(max=1)
        return own + torch.where(run.live[side], move, 0), torch.where(run.live[side], shortfall, 0)

    f, g = last_f, last_g = run.start
    momentum = torch.zeros_like(run.mass)
    holding = ~run.running
    for at, _, may_stop, of_stage, of_next_stage in settings.rounds():
        epsilon = run.epsilon(of_stage)
        # A round that holds f measures both marginals at one point, so only it can end the solve.
        next_f, row_shortfall = step(ROWS, f, g, epsilon, cold=at == 0 and start is None)
        f = torch.where(holding[:, None], f, next_f)
        next_g, column_shortfall = step(COLUMNS, g, f, epsilon, cold=False)
        error = run.relative(row_shortfall.abs().sum(1) + column_shortfall.abs().sum(1)) / epsilon[:, 0]
        reached = run.reached(error, may_stop)
        if run.ends(at, reached & holding, f, g, error):
            break
        holding = reached | (at + 1 == settings.max_iterations)
        # Nesterov's momentum, which starts again when it points downhill or ε changes
        heading = next_g - last_g
        slope = (column_shortfall * heading - _LEVEL * epsilon * run.weights[COLUMNS] * heading.abs()).sum(1)
        uphill = (slope > 0) & (
            run.anneal(at, error) if settings.update == ACCELERATED else of_next_stage == of_stage
        )
        momentum = torch.where(uphill, momentum + 1, 0)
        share = ((momentum - 1).clamp(min=0) / (momentum + 2))[:, None]
        f, last_f = f + share * (f - last_f), f
        g, last_g = next_g + share * (next_g - last_g), next_g
    return run.result
