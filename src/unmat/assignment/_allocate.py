"""``allocate`` and ``allocate_implicit``: matching in which a column takes several rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import check_dense, check_matrices, check_same_device, checked_count, checked_mask
from .._core.costs import Metric, checked_points, paired_costs
from .._core.status import Status, first_failure, in_problem
from .._flow import MAX_SIDE, check_sides
from .._runtime import Backend, check_backend, needs_derivative
from ._allocate_op import allocate_op
from ._problem import check_has_float64, flat_batch


class Allocation(NamedTuple):
    """Each row's columns. An infeasible or invalid problem has none, a total of 0 and an infinite gap."""

    columns: Tensor
    """int64 [..., N, per_row], ascending; −1 for a row that takes no part."""
    total: Tensor
    """float64 [...], differentiable in the costs or the vectors."""
    gap: Tensor
    """How far from the optimum that can be, as the duals prove."""
    status: Tensor
    """Values of ``Status``."""


def allocate(
    cost: Tensor,
    *,
    capacity: int | Tensor,
    per_row: int = 1,
    maximize: bool = False,
    row_mask: Tensor | None = None,
    check: bool = True,
    backend: Backend | None = None,
) -> Allocation:
    """Give each row ``per_row`` distinct columns, within the columns' capacities, at the least total.

    With ``check=False``, a call on a GPU waits for it only at the sizes where ``unmat.transport.emd`` does.

    Args:
        cost: [..., N, M]. +inf (-inf when maximising) forbids a pair; NaN and the other infinity are invalid.
        capacity: One for all the columns, or integers [..., M]. A column of capacity 0 may hold anything.
        per_row: How many columns each row gets.

    The other arguments are those of ``solve``.

    Raises:
        ValueError: With ``check``, if a problem is infeasible or invalid.

    Example:
        >>> result = allocate(torch.tensor([[1, 2], [1, 5], [1, 9]]), capacity=2)
        >>> result.columns.tolist(), result.total.item()
        ([[1], [0], [0]], 4.0)
    """
    check_matrices("cost", cost, "[..., N, M]", " For two sets of vectors, use allocate_implicit.")
    result = _allocate(cost, None, "", capacity, per_row, maximize, row_mask, check, backend)
    if not needs_derivative(cost):
        return result
    paid = cost.gather(-1, result.columns.clamp(min=0)) if cost.shape[-1] else cost.sum(-1, keepdim=True)
    return result._replace(total=torch.where(result.columns >= 0, paid.double(), 0).sum((-2, -1)))


def allocate_implicit(
    q: Tensor,
    k: Tensor,
    *,
    capacity: int | Tensor,
    per_row: int = 1,
    metric: Metric = "sqeuclidean",
    maximize: bool = False,
    row_mask: Tensor | None = None,
    check: bool = True,
    backend: Backend | None = None,
) -> Allocation:
    """``allocate`` vectors ``q`` [..., N, D] to vectors ``k`` [..., M, D], with no N × M matrix.

    ``metric`` is as in ``solve_implicit``. With ``k`` as the centres, this is the step of balanced k-means.

    Example:
        >>> q, k = torch.tensor([[0.0], [1.0], [2.0], [9.0]]), torch.tensor([[0.0], [9.0]])
        >>> allocate_implicit(q, k, capacity=2).columns[:, 0].tolist()
        [0, 0, 1, 1]
    """
    q, k = checked_points(q, k, metric)
    result = _allocate(q, k, metric, capacity, per_row, maximize, row_mask, check, backend)
    if not (needs_derivative(q) or needs_derivative(k)):
        return result
    (q, k), columns = map(flat_batch, (q, k), (True, True)), flat_batch(result.columns)
    is_used, problems = columns[..., None] >= 0, torch.arange(len(q), device=q.device)[:, None, None]
    partners = k[problems, columns] if k.shape[1] else k.sum()
    # Unused vectors are replaced before any arithmetic, so that their NaNs reach no gradient.
    paid = paired_costs(torch.where(is_used, q[:, :, None], 0), torch.where(is_used, partners, 0), metric)
    return result._replace(total=torch.where(columns >= 0, paid, 0).sum((1, 2)).view(result.total.shape))


def _checked_capacities(
    capacity: Any, shape: Sequence[int], n: int, name: str, device: torch.device
) -> Tensor:
    if not isinstance(capacity, Tensor):
        need = "a count of rows, or a tensor of them [..., M]"
        return torch.full(
            shape, min(n, checked_count("capacity", capacity, need, 0, 2**63 - 1)), device=device
        )
    check_dense("capacity", capacity)
    if capacity.is_floating_point() or capacity.is_complex():
        raise TypeError(f"capacity must hold integers; got {capacity.dtype}.")
    check_same_device("capacity", capacity, name, device)
    pairs = zip(reversed(capacity.shape), reversed(shape), strict=False)
    if capacity.dim() > len(shape) or any(own not in (1, wanted) for own, wanted in pairs):
        raise ValueError(f"capacity must have shape {tuple(shape)}; got {tuple(capacity.shape)}.")
    return capacity.long().clamp(max=n).expand(shape)


def _allocate(
    first: Tensor, second: Tensor | None, metric: str, capacity: int | Tensor, per_row: int, maximize: bool,
    row_mask: Tensor | None, check: bool, backend: str | None,
) -> Allocation:  # fmt: skip
    name, (*batch_shape, n, m) = "cost" if second is None else "q", first.shape
    batch, m = math.prod(batch_shape), m if second is None else second.shape[-2]
    per_row = checked_count("per_row", per_row, f"from 1 to {MAX_SIDE:,}", 1, MAX_SIDE)
    check_sides(n * per_row, m)
    check_has_float64(name, first)
    check_backend(backend)
    capacities = _checked_capacities(capacity, (*batch_shape, m), n, name, first.device)
    if row_mask is None:
        row_mask = first.new_ones(n, dtype=torch.bool)
    row_mask = checked_mask("row_mask", row_mask, (*batch_shape, n), name, first.device)
    found = allocate_op(
        flat_batch(first), None if second is None else flat_batch(second), capacities.reshape(batch, m),
        row_mask.reshape(batch, n), metric, per_row, bool(maximize), backend,
    )  # fmt: skip
    result = Allocation(*(part.view((*batch_shape, *part.shape[1:])) for part in found))
    if check and (failed := first_failure(result.status)):
        one = (
            None if part is None else part.detach()[tuple(failed[1])]
            for part in (first, second, capacities, row_mask)
        )
        raise ValueError(_explain(failed[0], in_problem(failed[1]), per_row, maximize, *one))
    return result


def _explain(status: Status, where: str, per_row: int, maximize: bool, *problem: Any) -> str:
    (cost, second, capacities, rows), forbidden = problem, -math.inf if maximize else math.inf
    wanted, is_open = per_row * int(rows.sum()), capacities > 0
    if (capacities < 0).any():
        return f"capacity must be 0 or more; got {int(capacities.min())}{where}."
    if status == Status.INVALID and second is not None:
        return f"q and k must be finite, with costs that fit in float64{where}. Leave rows out with row_mask."
    if status == Status.INVALID:
        return f"cost is invalid{where}: it holds NaN or {-forbidden:+}. Forbid a pair with {forbidden:+}."
    if per_row > is_open.sum():
        return (
            f"The problem is infeasible{where}: per_row is {per_row}, "
            f"but {int(is_open.sum())} columns have capacity."
        )
    if (places := int(capacities.clamp(max=wanted // per_row).sum())) < wanted:
        return (
            f"The problem is infeasible{where}: the rows need {wanted:,} places, and capacity has {places:,}."
        )
    allowed = (cost != forbidden) & is_open & rows[:, None]
    if len(short := (rows & (allowed.sum(1) < per_row)).nonzero()):
        count = int(allowed[short[0]].sum())
        return (
            f"cost is infeasible{where}: row {int(short[0])} needs {per_row} columns, "
            f"and all but {count} are forbidden ({forbidden:+}) or have no capacity."
        )
    return (
        f"cost is infeasible{where}: the forbidden ({forbidden:+}) pairs leave some rows too little capacity "
        "among the columns that they may use."
    )
