"""The Sinkhorn divergence."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.costs import Metric, checked_points
from .._runtime import Backend
from ._arguments import Relax, checked_problem, checked_settings, is_balanced
from ._epsilon import Epsilon
from ._failures import check_outcome
from ._objective import MASS_ROUNDING
from ._ops import read, solve_op
from ._problem import ACCELERATED, SYMMETRIC, Problem, Settings
from ._retry import retry_plainly

_METRICS = ("sqeuclidean", "euclidean", "cosine")  # whose exp(−C / ε) is positive definite


def sinkhorn_divergence(
    x: Tensor,
    y: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    metric: Metric = "sqeuclidean",
    epsilon: Epsilon,
    relative_epsilon: bool = False,
    max_iterations: int = 1000,
    tolerance: float | None = 1e-3,
    relax: Relax = None,
    check: bool = True,
    backend: Backend | None = None,
) -> Tensor:
    """Return OT(x, y) − OT(x, x) / 2 − OT(y, y) / 2 [...], a differentiable loss that is 0 for equal sets.

    OT is the ``objective`` of ``sinkhorn_implicit``, whose arguments these are, but for the metric ``"dot"``
    (Feydy et al. 2019). All three terms have the same ε, which if relative is to the costs of x with y.
    Under ``relax``, (ε/2) (Σa − Σb)² is added (Séjourné et al. 2019). If its two sides differ, the result
    can be negative.

    Example:
        >>> x = torch.tensor([[0.0], [1.0]])
        >>> round(sinkhorn_divergence(x, x + 3, epsilon=0.5).item(), 3)
        9.0
    """
    x, y = checked_points(x, y, metric, "xy", _METRICS)
    across, batch_shape = checked_problem("x", x, y, a, b, is_balanced(relax))
    options = (epsilon, relative_epsilon, max_iterations, tolerance, relax, backend)
    across, settings = checked_settings(across, batch_shape, False, metric, False, *options)
    x, y, weights, mass = across.first, across.second, (across.a, across.b), None  # type: ignore[assignment]
    if settings.relax is None and across.a is not None and across.b is not None:
        # At any other mass than 1, each term holds a multiple of ε that could swamp it. They would cancel.
        mass = across.a.sum(1, keepdim=True).abs()
        divisor = torch.where(mass > 0, mass, 1)
        weights = across.a / divisor, across.b / divisor

    is_symmetric = settings.update == ACCELERATED and settings.column_relax is None
    of_itself = settings._replace(update=SYMMETRIC) if is_symmetric else settings
    terms = [
        Problem(points, points, own, own, across.scales) for points, own in zip((x, y), weights, strict=True)
    ]
    solved = [_solve(term.detach(), None, of_itself) for term in terms]
    # Where the sets are close, y's own potential is nearly the answer, and the terms' errors cancel.
    start = pad(solved[1][:, y.shape[1] :], (x.shape[1], 0)) if is_symmetric else None
    terms.insert(0, Problem(x, y, *weights, across.scales))
    solved.insert(0, _solve(terms[0].detach(), start, settings))
    if start is not None:  # The solve's own retry had that start too.
        solved[0] = retry_plainly(solved[0], _solve, terms[0].detach(), None, settings, may_read=check)

    values = []
    for term, packed in zip(terms, solved, strict=True):
        if check:
            check_outcome(packed, term.detach(), settings, batch_shape, (a, b), "xy", stacklevel=3)
        values.append(
            read(term if torch.is_grad_enabled() else term.detach(), packed, None, "objective", settings)
        )
    # The terms nearly cancel, so they are subtracted in float64.
    divergence = values[0] - (values[1] + values[2]) / 2
    if is_symmetric and x.shape == y.shape:  # Their solvers differ, if only in rounding.
        divergence = divergence * ~_are_equal(across)
    if mass is not None:
        divergence = divergence * mass[:, 0]
    if settings.relax is not None:
        of_x, of_y = (side.sum(1, keepdim=True) for side in across.weights())
        difference = (of_x - of_y).masked_fill((of_x - of_y).abs() < MASS_ROUNDING * of_y, 0)
        divergence = divergence + (across.epsilon(settings) / 2 * difference.square())[:, 0]
    return divergence.to(across.dtype).view(batch_shape)


def _solve(problem: Problem, start: Tensor | None, settings: Settings) -> Tensor:
    return solve_op(*problem, start, *settings)


def _are_equal(problem: Problem) -> Tensor:
    assert problem.second is not None
    same = (problem.first == problem.second).all(2)
    if problem.a is not None:
        same = (same | (problem.a == 0)) & (problem.a == problem.b)
    return same.all(1)
