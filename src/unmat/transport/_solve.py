"""The public solvers: check the call, run the operator, wrap the result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.checks import check_matrices, check_same_device
from .._core.costs import Metric, checked_points
from .._runtime import Backend
from ._arguments import Epsilon, checked_problem, checked_settings
from ._failures import check_outcome
from ._objective import MASS_ROUNDING
from ._ops import solve_op
from ._problem import Problem, Settings
from ._result import Transport


def sinkhorn(
    cost: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    epsilon: Epsilon,
    max_iterations: int = 1000,
    tolerance: float | None = 1e-3,
    relax: float | None = None,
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
        epsilon: ε, in the units of the costs, or one for each iteration (see ``epsilon_schedule``).
            The last one holds from then on, and is the ε of the result.
        max_iterations: The most updates of both potentials.
        tolerance: Stop when ``marginal_error`` is at most this. None runs all the iterations.
        relax: Instead of fixing the marginals, add ``relax`` × their KL divergences from ``a`` and
            ``b`` (unbalanced transport). The totals may then differ.
        init: An earlier result of the same shape to start from.
        check: Raise for invalid input, and warn above the tolerance. Otherwise ``converged`` tells,
            and the results of an invalid problem are NaN.
        backend: ``"auto"``, ``"kernel"`` or ``"reference"``; by default ``UNMAT_BACKEND``, or auto.

    Example:
        >>> sinkhorn(torch.tensor([[1.0, 2.0], [2.0, 1.0]]), epsilon=1e-3).plan().tolist()
        [[0.5, 0.0], [0.0, 0.5]]
    """
    check_matrices("cost", cost, "[..., N, M]", " For two sets of points, use sinkhorn_implicit.")
    problem, batch_shape = checked_problem("cost", cost, None, a, b, _is_balanced(relax))
    settings = checked_settings(problem, False, "", False, epsilon, max_iterations, tolerance, relax, backend)
    return _solve(problem, batch_shape, settings, (a, b), init, check)


def sinkhorn_implicit(
    q: Tensor,
    k: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    metric: Metric = "sqeuclidean",
    maximize: bool = False,
    epsilon: Epsilon,
    max_iterations: int = 1000,
    tolerance: float | None = 1e-3,
    relax: float | None = None,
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
        metric: ``"sqeuclidean"`` (‖q − k‖²), ``"cosine"`` (1 − cos, and 1 for a zero vector) or
            ``"dot"`` (q · k).
        maximize: Maximise ⟨P, C⟩ − ε KL instead. Then P = a bᵀ ∘ exp((C − f − g) / ε).

    The other arguments are those of ``sinkhorn``.

    Example:
        >>> q = torch.tensor([[0.0], [1.0]])
        >>> sinkhorn_implicit(q, q.flip(0) + 0.1, epsilon=0.01).sample(seed=0).tolist()
        [1, 0]
    """
    q, k = checked_points(q, k, metric)
    problem, batch_shape = checked_problem("q", q, k, a, b, _is_balanced(relax))
    settings = checked_settings(
        problem, False, metric, maximize, epsilon, max_iterations, tolerance, relax, backend
    )
    return _solve(problem, batch_shape, settings, (a, b), init, check)


def dual_ascent(
    cost: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    epsilon: Epsilon,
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
    settings = checked_settings(problem, True, "", False, epsilon, max_iterations, tolerance, None, backend)
    return _solve(problem, batch_shape, settings, (a, b), init, check)


def dual_ascent_implicit(
    q: Tensor,
    k: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    metric: Metric = "sqeuclidean",
    maximize: bool = False,
    epsilon: Epsilon,
    max_iterations: int = 1000,
    tolerance: float | None = 1e-3,
    init: Transport | None = None,
    check: bool = True,
    backend: Backend | None = None,
) -> Transport:
    """``dual_ascent`` between two sets of points. It is called like ``sinkhorn_implicit``."""
    q, k = checked_points(q, k, metric)
    problem, batch_shape = checked_problem("q", q, k, a, b, True)
    settings = checked_settings(
        problem, True, metric, maximize, epsilon, max_iterations, tolerance, None, backend
    )
    return _solve(problem, batch_shape, settings, (a, b), init, check)


def sinkhorn_divergence(
    x: Tensor,
    y: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    epsilon: Epsilon,
    max_iterations: int = 1000,
    tolerance: float | None = 1e-3,
    relax: float | None = None,
    check: bool = True,
    backend: Backend | None = None,
) -> Tensor:
    """Return OT(x, y) − OT(x, x) / 2 − OT(y, y) / 2 [...], a differentiable loss that is 0 for equal sets.

    OT is the ``objective`` of ``sinkhorn_implicit`` with squared distances, whose arguments these are
    (Feydy et al. 2019). Under ``relax``, (ε/2) (Σa − Σb)² is added (Séjourné et al. 2019).

    Example:
        >>> x = torch.tensor([[0.0], [1.0]])
        >>> round(sinkhorn_divergence(x, x + 3, epsilon=0.5).item(), 3)
        9.0
    """
    x, y = checked_points(x, y, "sqeuclidean", "xy")
    across, batch_shape = checked_problem("x", x, y, a, b, _is_balanced(relax))
    options = (epsilon, max_iterations, tolerance, relax, backend)
    settings = checked_settings(across, False, "sqeuclidean", False, *options)
    x, y, weights, mass = across.first, across.second, (across.a, across.b), None  # type: ignore[assignment]
    if settings.relax is None and across.a is not None and across.b is not None:
        # At any other mass than 1, each term holds a multiple of ε that could swamp it. They would cancel.
        mass = across.a.sum(1, keepdim=True).abs()
        divisor = torch.where(mass > 0, mass, 1)
        weights = across.a / divisor, across.b / divisor
    terms = [
        Problem(x, y, *weights),
        Problem(x, x, weights[0], weights[0]),
        Problem(y, y, weights[1], weights[1]),
    ]
    # The terms nearly cancel, so they are subtracted in float64.
    values = []
    for term in terms:
        values.append(_solve(term, batch_shape, settings, (a, b), None, check, "xy")._read_once("objective"))
    divergence = values[0] - (values[1] + values[2]) / 2
    if mass is not None:
        divergence = divergence * mass[:, 0]
    if settings.relax is not None:
        of_x, of_y = (side.sum(1) for side in across.weights())
        is_rounding = (of_x - of_y).abs() < MASS_ROUNDING * of_y
        divergence = divergence + settings.epsilon / 2 * (of_x - of_y).masked_fill(is_rounding, 0).square()
    return divergence.to(across.dtype).view(batch_shape)


def _is_balanced(relax: object) -> bool:
    return relax is None or (isinstance(relax, float) and relax == torch.inf)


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
    settings: Settings,
    given_weights: tuple[Tensor | None, Tensor | None],
    init: Transport | None,
    check: bool,
    names: str = "qk",
) -> Transport:
    start = None if init is None else checked_start(init, problem, batch_shape, settings.maximize)
    detached = problem.detach()
    packed = solve_op(*detached, start, *settings)
    if check:
        check_outcome(packed, detached, settings, batch_shape, given_weights, names)
    return Transport(problem if torch.is_grad_enabled() else detached, settings, packed, batch_shape)
