"""Transport on a CPU. Dual ascent and shards run the reference's loops, on tiles of costs."""

import numpy as np
import torch
from torch import Tensor

from ..._runtime import slices
from ..._runtime.cpu import run_in_threads
from .. import _barycenter_reference, _tile_totals, reference
from .._barycenter_products import by_products
from .._coupling import coupling
from .._problem import COLUMNS, ROWS, Problem, Settings
from .._retry import solve_with_retry
from .._route_reference import route
from .._tiles import Tiles
from . import barycenter_steps, large, rounds, small
from .rounds import Array, Rules
from .slacks import SlackTotals

__all__ = ["barycenter", "coupling", "route", "solve", "solve_shard"]

_COSTS_AT_ONCE = 1 << 20  # for each thread
_COSTS_IN_CACHE = 1 << 17

solve_shard = _tile_totals.solve


def solve(problem: Problem, start: Tensor | None, settings: Settings) -> Tensor:
    """Solve a batch, and return the packed result."""
    return solve_with_retry(_solve_once, problem, start, settings)


def _solve_once(problem: Problem, start: Tensor | None, settings: Settings) -> Tensor:
    batch, n, m = problem.shape
    if settings.quadratic:
        return reference.dual_ascent(SlackTotals(Tiles(problem, settings)), problem, start, settings)
    tolerance = -1.0 if settings.tolerance is None else settings.tolerance
    inverses = 1 / settings.penalty(ROWS), 1 / settings.penalty(COLUMNS)
    rules = Rules(np.array(settings.epsilons), settings.max_iterations, tolerance, *inverses, settings.update)
    results, nothing = np.empty((batch, n + m + 2)), np.empty((batch, 0))
    a, b, given = (
        nothing if part is None else part.contiguous().numpy() for part in (problem.a, problem.b, start)
    )
    scales = nothing.ravel() if problem.scales is None else problem.scales.numpy()
    if n * m > large.MAX_SMALL_COSTS:
        for at in range(batch):
            state = rounds.begin(n, m, a[at], b[at], given[at], scales[at] if len(scales) else 1.0, rules)
            large.solve(Tiles(problem.take(slice(at, at + 1)), settings), state, rules, results[at])
        return torch.from_numpy(results)
    threads = torch.get_num_threads()
    # PyTorch's workers spin for a while after making the costs. Of two cores, that leaves one.
    step = 1 if threads <= 2 and n * m > _COSTS_IN_CACHE else max(1, _COSTS_AT_ONCE // (n * m)) * threads
    kernels = np.empty((min(step, batch), n, m))  # A new thread's own memory would first have to be paged in.
    for some in slices(batch, step):
        costs = Tiles(problem if step >= batch else problem.take(some), settings).costs(ROWS).numpy()
        _solve_small(rules, kernels, costs, a[some], b[some], given[some], scales[some], results[some])
    return torch.from_numpy(results)


def _solve_small(rules: Rules, kernels: Array, costs: Array, *arrays: Array) -> None:
    def task(first: int, stop: int) -> None:
        small.solve_each(costs, *arrays, kernels[first], first, stop, *rules)

    size = costs[0].size
    run_in_threads(task, len(costs), size * min(rules.last_round, 20) // 4, size * rules.last_round)


def barycenter(
    cost: Tensor, histograms: Tensor, weights: Tensor, settings: Settings
) -> _barycenter_reference.Solution:
    arguments = cost, histograms, weights, settings
    return by_products(barycenter_steps.bind, *arguments) or _barycenter_reference.barycenter(
        solve, *arguments
    )
