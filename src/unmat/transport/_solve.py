"""The public solvers: check the call, run the operator, wrap the result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_matrices, check_same_device
from .._core.costs import Metric, checked_points
from .._runtime import Backend
from ._arguments import Relax, checked_problem, checked_settings, is_balanced
from ._epsilon import Epsilon
from ._failures import check_outcome
from ._ops import solve_op
from ._prepared import prepared_for
from ._problem import Problem
from ._result import Transport


def sinkhorn(
    cost: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    epsilon: Epsilon,
    relative_epsilon: bool = False,
    max_iterations: int = 1000,
    tolerance: float | None = 1e-3,
    relax: Relax = None,
    init: Transport | None = None,
    check: bool = True,
    backend: Backend | None = None,
) -> Transport:
    """Minimise ⟨P, C⟩ + ε KL(P ‖ a⊗b) over the plans P with row sums ``a`` and column sums ``b``.

    The plan is P = a bᵀ ∘ exp((f + g − C) / ε) (Cuturi 2013). With ``check=False``, a call on a GPU
    never waits for it.

    Args:
        cost: [..., N, M]. +inf forbids a pair; NaN and -inf are invalid.
        a: [..., N] weights, by default 1/N each. A point of weight 0 takes no part, and its costs
            may hold anything.
        b: [..., M], the same for the columns, with the same total as ``a``.
        epsilon: ε, in the units of the costs. A tensor [...] has one for each problem. A sequence has one
            for each iteration (see ``epsilon_schedule``); the last holds from then on, and is the result's.
        relative_epsilon: Multiply ε by the problem's mean cost, over the allowed pairs that take part.
        max_iterations: The most updates of both potentials. If accelerated ones stop short of the
            tolerance, as many plain ones are tried.
        tolerance: Stop when ``marginal_error`` is at most this. Unless ε is a sequence, the solver then
            anneals and accelerates by itself. None runs all the iterations, and plain ones.
        relax: Instead of fixing the marginals, add ``relax`` × their KL divergences from ``a`` and
            ``b`` (unbalanced transport). The totals may then differ. A pair has one for each, of
            which None keeps that side's constraint.
        init: An earlier result of the same shape to start from.
        check: Raise for invalid input. Warn above the tolerance. Otherwise ``converged`` tells, and the
            results of an invalid problem are NaN.
        backend: ``"auto"``, ``"kernel"`` or ``"reference"``; by default ``UNMAT_BACKEND``, or auto.

    Example:
        >>> sinkhorn(torch.tensor([[1.0, 2.0], [2.0, 1.0]]), epsilon=1e-3).plan().tolist()
        [[0.5, 0.0], [0.0, 0.5]]
    """
    check_matrices("cost", cost, "[..., N, M]", " For two sets of points, use sinkhorn_implicit.")
    problem, batch_shape = checked_problem("cost", cost, None, a, b, is_balanced(relax))
    options = epsilon, relative_epsilon, max_iterations, tolerance, relax, backend
    return _solve(problem, batch_shape, (False, "", False, *options), (a, b), init, check)


def sinkhorn_implicit(
    q: Tensor,
    k: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    metric: Metric = "sqeuclidean",
    maximize: bool = False,
    epsilon: Epsilon,
    relative_epsilon: bool = False,
    max_iterations: int = 1000,
    tolerance: float | None = 1e-3,
    relax: Relax = None,
    init: Transport | None = None,
    check: bool = True,
    backend: Backend | None = None,
) -> Transport:
    """``sinkhorn`` between two sets of points, in memory that grows with N + M and not with N × M.

    With a ``tolerance``, a batch of more than 2**22 pairs asks the GPU every 8 iterations whether it
    is done. With ``tolerance=None`` and ``check=False``, a call never waits.

    Args:
        q: [..., N, D], the rows.
        k: [..., M, D], the columns. The batch dimensions broadcast with those of ``q``.
        metric: ``"sqeuclidean"`` (‖q − k‖²), ``"euclidean"`` (‖q − k‖, whose gradient at 0 is 0),
            ``"cosine"`` (1 − cos, and 1 for a zero vector) or ``"dot"`` (q · k).
        maximize: Maximise ⟨P, C⟩ − ε KL instead. Then P = a bᵀ ∘ exp((C − f − g) / ε).

    The other arguments are those of ``sinkhorn``.

    Example:
        >>> q = torch.tensor([[0.0], [1.0]])
        >>> sinkhorn_implicit(q, q.flip(0) + 0.1, epsilon=0.01).sample(seed=0).tolist()
        [1, 0]
    """
    q, k = checked_points(q, k, metric)
    problem, batch_shape = checked_problem("q", q, k, a, b, is_balanced(relax))
    options = epsilon, relative_epsilon, max_iterations, tolerance, relax, backend
    return _solve(problem, batch_shape, (False, metric, maximize, *options), (a, b), init, check)


def dual_ascent(
    cost: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    epsilon: Epsilon,
    relative_epsilon: bool = False,
    max_iterations: int = 1000,
    tolerance: float | None = 1e-3,
    init: Transport | None = None,
    check: bool = True,
    backend: Backend | None = None,
) -> Transport:
    """Minimise ⟨P, C⟩ + (ε/2) ‖P‖² over the plans with the given marginals. The optimum is sparse.

    The plan is P = max(f + g − C, 0) / ε (Blondel et al. 2018). There is no step size to choose.
    A row's positive values of f + g − C sum to ε × its weight, so ε should grow with N.
    The arguments are those of ``sinkhorn``.

    Example:
        >>> result = dual_ascent(torch.tensor([[1.0, 2.0], [2.0, 1.0]]), epsilon=1.0, tolerance=1e-9)
        >>> result.plan().tolist()
        [[0.5, 0.0], [0.0, 0.5]]
    """
    check_matrices("cost", cost, "[..., N, M]", " For two sets of points, use dual_ascent_implicit.")
    problem, batch_shape = checked_problem("cost", cost, None, a, b, True)
    options = epsilon, relative_epsilon, max_iterations, tolerance, None, backend
    return _solve(problem, batch_shape, (True, "", False, *options), (a, b), init, check)


def dual_ascent_implicit(
    q: Tensor,
    k: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    metric: Metric = "sqeuclidean",
    maximize: bool = False,
    epsilon: Epsilon,
    relative_epsilon: bool = False,
    max_iterations: int = 1000,
    tolerance: float | None = 1e-3,
    init: Transport | None = None,
    check: bool = True,
    backend: Backend | None = None,
) -> Transport:
    """``dual_ascent`` between two sets of points. It is called like ``sinkhorn_implicit``."""
    q, k = checked_points(q, k, metric)
    problem, batch_shape = checked_problem("q", q, k, a, b, True)
    options = epsilon, relative_epsilon, max_iterations, tolerance, None, backend
    return _solve(problem, batch_shape, (True, metric, maximize, *options), (a, b), init, check)


def checked_start(init: Transport, problem: Problem, batch_shape: Sequence[int], maximize: bool) -> Tensor:
    """Return the packed potentials to start from."""
    if not isinstance(init, Transport):
        raise TypeError(f"init must be the Transport of an earlier solve; got {type(init).__name__}.")
    wanted, found = (*batch_shape, *problem.shape[1:]), (*init._batch_shape, *init._problem.shape[1:])
    if found != wanted:
        raise ValueError(f"init must be the result of a problem of shape {wanted}; got one of shape {found}.")
    check_same_device("init", init._packed, "the problem", problem.first.device)
    return init._packed if init._settings.maximize == maximize else -init._packed


def _solve(
    problem: Problem,
    batch_shape: Sequence[int],
    options: tuple[Any, ...],
    given_weights: tuple[Tensor | None, Tensor | None],
    init: Transport | None,
    check: bool,
) -> Transport:
    if prepared := prepared_for(problem, options):
        settings = prepared.settings
    else:
        problem, settings = checked_settings(problem, batch_shape, *options)
    start = None if init is None else checked_start(init, problem, batch_shape, settings.maximize)
    packed = prepared.solve(problem, start) if prepared else solve_op(*problem.detach(), start, *settings)
    if check:
        check_outcome(packed, problem.detach(), settings, batch_shape, given_weights, "qk", stacklevel=4)
    result = Transport(
        problem if torch.is_grad_enabled() else problem.detach(), settings, packed, batch_shape
    )
    result._prepared = prepared
    return result
