"""``solve`` and ``solve_implicit``: check the call, run the operator, wrap the result."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.checks import check_matrices, checked_mask, checked_number
from .._core.costs import Metric, checked_points, paired_costs
from .._core.status import first_failure, in_problem
from .._runtime import Backend, check_backend, needs_derivative, uncompiled
from ._ops import solve_implicit_op, solve_op, solve_waiting_op
from ._problem import MAX_SIDE, MIN_STEERED_COSTS, check_has_float64, flat_batch, integer_magnitude
from ._result import Assignment, Status
from ._sparse import checked_graph, solve_graph


def solve(
    cost: Tensor,
    *,
    maximize: bool = False,
    row_mask: Tensor | None = None,
    col_mask: Tensor | None = None,
    cost_limit: float | None = None,
    tolerance: float = 0.0,
    check: bool = True,
    backend: Backend | None = None,
) -> Assignment:
    """Match rows to columns at the least total cost.

    min(N, M) pairs are matched. The total is the float64 optimum to 1e-9 relative, and exactly so
    for integer costs. With ``check=False``, a call on a GPU never waits for it, at any size. From
    8,192 × 8,192 on, costs of real data are several times quicker with the default, which may wait.

    Args:
        cost: [..., N, M], boolean, integer or float. +inf (-inf when maximising) forbids a pair.
            NaN and the other infinity are invalid, as are integers beyond 2**51 / min(N, M).
            Or a sparse tensor [N, M], in which a missing entry is forbidden, a stored zero is a pair, and
            duplicates add up. That takes memory for its entries alone, and waits for the device.
        maximize: Find the greatest total instead.
        row_mask: [..., N], True where a row takes part. The others may hold anything.
        col_mask: [..., M], the same for columns.
        cost_limit: Match any number of pairs, minimising the sum of ``cost - cost_limit``: only
            pairs below the limit match (above it, when maximising).
        tolerance: Allow a total that is up to ``tolerance * min(N, M)`` from the optimum.
        check: Raise for an infeasible or invalid problem. Otherwise its ``status`` tells.
        backend: ``"auto"``, ``"kernel"`` or ``"reference"``; by default ``UNMAT_BACKEND``, or auto.

    Raises:
        ValueError: With ``check``, if a problem is infeasible or invalid.

    Example:
        >>> result = solve(torch.tensor([[4, 1, 3], [2, 0, 5], [3, 2, 2]]))
        >>> result.columns.tolist(), result.total.item()
        ([1, 0, 2], 5.0)
    """
    if is_sparse(cost):
        return solve_sparse(cost, check, row_mask, col_mask, maximize, cost_limit, tolerance, backend)
    result = solve_stored(cost, check, row_mask, col_mask, maximize, cost_limit, tolerance, backend)
    if check and (failed := first_failure(result.status)):
        raise ValueError(_explain_costs(cost, maximize, *failed))
    if needs_derivative(cost):
        columns = result.columns
        paid = cost.gather(-1, columns.clamp(min=0)[..., None])[..., 0] if cost.shape[-1] else cost.sum(-1)
        result._differentiable_total = torch.where(columns >= 0, paid.double(), 0).sum(-1)
    return result


def is_sparse(cost: object) -> bool:
    """Say whether it is a sparse tensor, of any layout."""
    if not isinstance(cost, Tensor) or is_dynamo_compiling():  # The compiler takes only dense ones.
        return False
    return cost.layout is not torch.strided and not cost.is_nested


@uncompiled
def solve_sparse(cost: Tensor, check: bool, *options: Any) -> Assignment:
    """The ``options`` are those of ``solve_stored``."""
    rows, columns, costs, n, m = graph = checked_graph("cost", cost)
    options = _checked_options("cost", cost, n, m, *options)
    result = Assignment(solve_graph(graph, *options), (), n, m)
    if check and (failed := first_failure(result.status)):
        raise ValueError(_explain_costs(cost, options[2], *failed))
    if needs_derivative(costs):
        result._differentiable_total = costs[result.columns[rows] == columns].double().sum()
    return result


def solve_stored(cost: Tensor, may_wait: bool, *options: Any) -> Assignment:
    """Leave a failure in the status. The ``options`` are ``_checked_options``'s, from the masks on."""
    check_matrices("cost", cost, "[..., N, M]", " To match two sets of vectors, use solve_implicit.")
    *batch_shape, n, m = cost.shape
    options = _checked_options("cost", cost, n, m, *options)
    operator = solve_waiting_op if may_wait and n * m >= MIN_STEERED_COSTS and cost.numel() else solve_op
    return Assignment(operator(flat_batch(cost), *options), batch_shape, n, m)


def solve_implicit(
    q: Tensor,
    k: Tensor,
    *,
    metric: Metric = "sqeuclidean",
    maximize: bool = False,
    row_mask: Tensor | None = None,
    col_mask: Tensor | None = None,
    cost_limit: float | None = None,
    tolerance: float = 0.0,
    check: bool = True,
    backend: Backend | None = None,
) -> Assignment:
    """Match two sets of vectors, in memory that grows with N + M and not with N × M.

    The total is the optimum of the float64 costs to 1e-7 relative. Costs are held only up to a cap:
    1 GiB on a CPU, and on a GPU 1/24 of its memory, up to 3 GiB. A problem of more than 2**22 pairs
    (2,048 × 2,048) may wait for the device, and cannot be captured in a CUDA graph.

    Args:
        q: [..., N, D], the rows. A NaN or infinite coordinate is invalid.
        k: [..., M, D], the columns. The batch dimensions broadcast with those of ``q``.
        metric: ``"sqeuclidean"`` (‖q − k‖²), ``"euclidean"`` (‖q − k‖, whose gradient at 0 is 0),
            ``"cosine"`` (1 − cos, and 1 for a zero vector) or ``"dot"`` (q · k). For the most
            similar pairs by dot product, also pass ``maximize``.

    The other arguments, and the errors, are those of ``solve``.

    Example:
        >>> q = torch.tensor([[0.0, 0.0], [5.0, 5.0]])
        >>> solve_implicit(q, q.flip(0) + 0.1).columns.tolist()
        [1, 0]
    """
    q, k = checked_points(q, k, metric)
    batch_shape, n, m = q.shape[:-2], q.shape[-2], k.shape[-2]
    options = _checked_options("q", q, n, m, row_mask, col_mask, maximize, cost_limit, tolerance, backend)
    packed = solve_implicit_op(flat_batch(q), flat_batch(k), metric, *options)
    result = Assignment(packed, batch_shape, n, m)
    if check and (failed := first_failure(result.status)):
        raise ValueError(
            f"q and k must be finite, with costs that fit in float64; got a NaN, infinite or overflowing "
            f"value{in_problem(failed[1])}. Leave such vectors out with row_mask or col_mask."
        )
    if needs_derivative(q) or needs_derivative(k):
        matched = result.columns[..., None] >= 0
        partners = k.gather(-2, result.columns.clamp(min=0)[..., None].expand(q.shape)) if m else q + k.sum()
        # Unmatched vectors are replaced before any arithmetic, so that their NaNs reach no gradient.
        paid = paired_costs(torch.where(matched, q, 0), torch.where(matched, partners, 0), metric)
        result._differentiable_total = torch.where(matched[..., 0], paid, 0).sum(-1)
    return result


def _checked_options(
    name: str,
    data: Tensor,
    n: int,
    m: int,
    row_mask: Tensor | None,
    col_mask: Tensor | None,
    maximize: bool,
    cost_limit: float | None,
    tolerance: float,
    backend: str | None,
) -> tuple[Tensor | None, Tensor | None, bool, float | None, float, str | None]:
    if n > MAX_SIDE or m > MAX_SIDE:
        raise ValueError(f"A problem can have at most {MAX_SIDE:,} rows and columns; got {n:,} × {m:,}.")
    check_has_float64(name, data)
    check_backend(backend)
    if type(tolerance) is not float or tolerance != 0:
        tolerance = checked_number("tolerance", tolerance, "a finite number, 0 or more", at_least=0)
    if isinstance(cost_limit, float) and cost_limit == (-math.inf if maximize else math.inf):
        cost_limit = None
    if cost_limit is not None:
        cost_limit = checked_number("cost_limit", cost_limit, "a finite number or None")
    row_mask = None if row_mask is None else _flat_mask("row_mask", row_mask, n, name, data)
    col_mask = None if col_mask is None else _flat_mask("col_mask", col_mask, m, name, data)
    return row_mask, col_mask, bool(maximize), cost_limit, tolerance, backend


def _flat_mask(name: str, mask: Tensor, size: int, data_name: str, data: Tensor) -> Tensor:
    batch_shape = data.shape[:-2]
    mask = checked_mask(name, mask, (*batch_shape, size), data_name, data.device)
    return mask.reshape(math.prod(batch_shape), size)


def _explain_costs(cost: Tensor, maximize: bool, status: Status, index: Sequence[int]) -> str:
    forbidden, invalid = ("-inf", "+inf") if maximize else ("+inf", "-inf")
    if status == Status.INFEASIBLE:
        kind = "missing or forbidden" if is_sparse(cost) else "forbidden"
        return (
            f"cost is infeasible{in_problem(index)}: every full matching uses a {kind} ({forbidden}) pair. "
            "To let rows stay unmatched, pass cost_limit."
        )
    if cost.is_floating_point():
        return (
            f"cost is invalid{in_problem(index)}: it holds NaN or {invalid}. Forbid a pair with {forbidden}, "
            "and leave padding out with row_mask or col_mask."
        )
    largest = integer_magnitude(*cost.shape[-2:])
    return (
        f"cost is invalid{in_problem(index)}: at this size, integers beyond ±{largest:,} "
        "cannot be solved exactly. Convert it to float64 to accept rounding."
    )
