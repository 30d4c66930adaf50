"""``emd`` and ``emd_implicit``: check the call, run the operator, wrap the result."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.checks import check_matrices
from .._core.costs import Metric, checked_points
from .._core.status import Status, first_failure, in_problem
from .._flow import check_sides
from .._runtime import Backend, check_backend
from ._arguments import checked_problem
from ._exact_ops import exact_settings, solve_op
from ._exact_result import ExactTransport
from ._exact_solution import Solution
from ._failures import fault_of_input, fault_of_weights
from ._problem import Problem, Settings


def emd(
    cost: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    check: bool = True,
    backend: Backend | None = None,
) -> ExactTransport:
    """Minimise ⟨P, C⟩ exactly, over the plans P with row sums ``a`` and column sums ``b``.

    This is the earth mover's distance, by the network simplex method. With ``check=False``, a call on a GPU
    never waits for it up to 512 × 512, or in a batch of B up to (B + 3) × 2**16 pairs a problem, and
    at most 2**22. Larger problems are steered by the host, and cannot be captured in a CUDA graph.

    Args:
        cost: [..., N, M]. +inf forbids a pair; NaN and -inf are invalid.
        a: [..., N] weights, by default 1/N each. A point of weight 0 takes no part, and its costs
            may hold anything.
        b: [..., M], the same for the columns. Its total may differ from ``a``'s by a rounding, and is
            scaled to that.
        check: Raise for an infeasible or invalid problem. Otherwise its ``status`` tells.
        backend: ``"auto"``, ``"kernel"`` or ``"reference"``; by default ``UNMAT_BACKEND``, or auto.

    Example:
        >>> result = emd(torch.tensor([[1.0, 2.0], [2.0, 1.0]]), torch.tensor([0.75, 0.25]))
        >>> result.plan().tolist(), result.cost.item()
        ([[0.5, 0.25], [0.0, 0.25]], 1.25)
    """
    check_matrices("cost", cost, "[..., N, M]", " For two sets of points, use emd_implicit.")
    check_sides(*cost.shape[-2:])
    return _solve(*checked_problem("cost", cost, None, a, b, True), "", False, (a, b), check, backend)


def emd_implicit(
    q: Tensor,
    k: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    metric: Metric = "sqeuclidean",
    maximize: bool = False,
    check: bool = True,
    backend: Backend | None = None,
) -> ExactTransport:
    """``emd`` between two sets of points, in memory that grows with N + M and not with N × M.

    The cost is the square of the 2-Wasserstein distance, or with ``"euclidean"`` the 1-Wasserstein distance.

    Args:
        q: [..., N, D], the rows.
        k: [..., M, D], the columns. The batch dimensions broadcast with those of ``q``.
        metric: ``"sqeuclidean"`` (‖q − k‖²), ``"euclidean"`` (‖q − k‖, whose gradient at 0 is 0),
            ``"cosine"`` (1 − cos, and 1 for a zero vector) or ``"dot"`` (q · k).
        maximize: Maximise ⟨P, C⟩ instead.

    The other arguments are those of ``emd``.

    Example:
        >>> emd_implicit(torch.tensor([[0.0], [4.0]]), torch.tensor([[1.0]]), metric="euclidean").cost.item()
        2.0
    """
    q, k = checked_points(q, k, metric)
    check_sides(q.shape[-2], k.shape[-2])
    return _solve(*checked_problem("q", q, k, a, b, True), metric, bool(maximize), (a, b), check, backend)


def _solve(
    problem: Problem, batch_shape: Sequence[int], metric: str, maximize: bool,
    weights: tuple[Tensor | None, Tensor | None], check: bool, backend: str | None,
) -> ExactTransport:  # fmt: skip
    check_backend(backend)
    detached, settings = problem.detach(), exact_settings(metric, maximize, backend)
    solution = Solution(*solve_op(*detached[:4], metric, maximize, backend))
    if check and (failed := first_failure(solution.status.view(batch_shape))):
        raise ValueError(_explain(detached, settings, batch_shape, weights, *failed))
    return ExactTransport(problem if torch.is_grad_enabled() else detached, settings, solution, batch_shape)


def _explain(
    problem: Problem, settings: Settings, batch_shape: Sequence[int], weights: Sequence[Tensor | None],
    status: Status, index: Sequence[int],
) -> str:  # fmt: skip
    number, where = (
        sum(at * math.prod(batch_shape[dim + 1 :]) for dim, at in enumerate(index)),
        in_problem(index),
    )
    a, b = (
        None if w is None else w.detach().expand(*batch_shape, w.shape[-1])[tuple(index)] for w in weights
    )
    fault = fault_of_weights(a, b, problem.shape[1:], settings, where)
    if fault := fault or fault_of_input(problem, number, settings, where, "qk"):
        return fault
    if status == Status.INVALID:
        return f"The costs or the weights overflow float64{where}. Scale them down."
    return (
        f"cost is infeasible{where}: the forbidden (+inf) pairs leave some rows more weight than the columns "
        "that they may use. Groups that are cut off from each other need the same totals, to 1e-9."
    )
