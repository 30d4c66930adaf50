"""Sinkhorn on points of few dimensions: sorted, so that tiles can be skipped, and solved coarsely first."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._problem import ACCELERATED, COLUMNS, DEFAULT_TOLERANCE, PLAIN, ROWS, Problem, Settings, may_wait
from .._retry import Solver
from .morton_keys import morton_order

MAX_DEPTHS = {"sqeuclidean": 4, "euclidean": 8}  # Past them, Tensor Cores are quicker.
MIN_COARSENED_COSTS, MIN_COARSENED_LINES, CLUSTER = 1 << 29, 1 << 12, 8
_POOR_START = 0.3  # a marginal error


def suits(problem: Problem, settings: Settings) -> bool:
    """Say whether ``logsumexp_direct.cu`` takes it. A plain round of squared distances leaves no term out."""
    if settings.quadratic or settings.maximize or problem.dtype == torch.float64:
        return False
    is_wanted = settings.update != PLAIN or settings.metric == "euclidean"
    return is_wanted and 0 < problem.first.shape[2] <= MAX_DEPTHS.get(settings.metric, 0)


def solve(solve_sorted: Solver, problem: Problem, start: Tensor | None, settings: Settings) -> Tensor:
    """Solve a batch."""
    (q, k, a, b, scales), (batch, n, m) = problem, problem.shape
    assert k is not None
    rows = morton_order(q, a)
    columns = rows if k is q and b is a else morton_order(k, b)
    ends = torch.arange(n + m, n + m + 2, device=q.device).expand(batch, 2)
    places = torch.cat([rows, columns + n, ends], 1)
    in_order = Problem(
        q.take_along_dim(rows[:, :, None], 1), k.take_along_dim(columns[:, :, None], 1),
        None if a is None else a.gather(1, rows), None if b is None else b.gather(1, columns), scales,
    )  # fmt: skip
    result = _solve_by_scales(
        solve_sorted, in_order, None if start is None else start.gather(1, places), settings
    )
    return torch.empty_like(result).scatter_(1, places, result)


def _solve_by_scales(
    solve_sorted: Solver, problem: Problem, start: Tensor | None, settings: Settings
) -> Tensor:
    """Annealing takes its first rounds at an ε that skips nothing. They cost little on clusters of points."""
    (_, n, m), (a, b) = problem.shape, problem.weights()
    if settings.update != ACCELERATED or n * m < MIN_COARSENED_COSTS or not may_wait(a.device, settings):
        return solve_sorted(problem, start, settings)
    one_round = settings._replace(max_iterations=0, tolerance=None, update=PLAIN)
    if start is None or not solve_sorted(problem, start, one_round)[:, -2].max() < _POOR_START:
        assert problem.second is not None
        (q, of_q), (k, of_k) = _clusters(problem.first, a), _clusters(problem.second, b)
        roughly = settings._replace(tolerance=max(settings.tolerance or 0, DEFAULT_TOLERANCE))
        coarse = _solve_by_scales(solve_sorted, Problem(q, k, of_q, of_k, problem.scales), None, roughly)
        # With the sides swapped, a round's f is the columns' best reply to the clusters of rows.
        if settings.relax is not None:
            one_round = one_round._replace(
                relax=settings.penalty(COLUMNS), column_relax=settings.penalty(ROWS)
            )
        turned = Problem(problem.second.float(), q, b, of_q, problem.scales)
        start = pad(solve_sorted(turned, pad(coarse[:, : q.shape[1]], (m, 2)), one_round)[:, :m], (n, 2))
    return solve_sorted(problem, start, settings)


def _clusters(points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centres of mass of runs of sorted points, and their weights."""
    if (count := points.shape[1]) < MIN_COARSENED_LINES:
        return points.float(), weights
    moments = torch.where(weights[:, :, None] != 0, points * weights[:, :, None], 0)
    moments = pad(moments, (0, 0, 0, -count % CLUSTER)).unflatten(1, (-1, CLUSTER)).sum(2)
    masses = pad(weights, (0, -count % CLUSTER)).unflatten(1, (-1, CLUSTER)).sum(2)
    return (moments / masses[:, :, None]).float(), masses
