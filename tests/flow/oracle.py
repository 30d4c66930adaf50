"""Checks of a result against POT or SciPy's linear programs, and against its own duals."""

import numpy as np
import ot
import pytest
import scipy.sparse
import torch
from scipy.optimize import linprog

from unmat.assignment import Status

PRECISE = {"options": {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}}


def array(tensor):
    return tensor.detach().cpu().double().numpy()


def weights(*shape, spread=1.0):
    return (spread * torch.randn(shape, dtype=torch.float64)).softmax(-1)


def _program(cost, most=None):
    """Return the allowed pairs' costs, their bounds, and the matrices that sum their rows and columns."""
    rows, columns = np.nonzero(cost < np.inf)
    pairs, ones = np.arange(len(rows)), np.ones(len(rows))
    sums = [
        scipy.sparse.csr_array((ones, (lines, pairs)), (size, len(rows)))
        for lines, size in zip((rows, columns), cost.shape, strict=True)
    ]
    return cost[rows, columns], (0, most), *sums


def least_cost(cost, a, b):
    """Return None if there is no plan."""
    if np.isfinite(cost).all():
        scale = np.abs(cost).max() or 1  # POT's own tolerances are absolute.
        return ot.emd2(a / a.sum(), b / b.sum(), cost / scale, numItermax=10**8) * scale * a.sum()
    costs, bounds, of_rows, of_columns = _program(cost)
    if not len(costs):
        return None
    return linprog(
        costs, A_eq=scipy.sparse.vstack([of_rows, of_columns]), b_eq=[*a, *b], bounds=bounds, **PRECISE
    ).fun


def assert_exact(result, cost, a=None, b=None, expected=None):
    """Check one problem. Its costs are those that are minimised."""
    cost, (n, m) = array(cost), cost.shape
    a, b = (np.full(size, 1 / size) if w is None else array(w) for w, size in ((a, n), (b, m)))
    b, live = b * (a.sum() / b.sum()), np.ix_(a > 0, b > 0)
    expected = least_cost(cost[live], a[a > 0], b[b > 0]) if expected is None else expected
    plan, f, g = array(result.plan()), array(result.f), array(result.g)
    if expected is None:
        assert result.status == Status.INFEASIBLE
        assert not plan.any()
        return
    assert result.status == Status.OPTIMAL
    assert plan.min() >= 0
    assert (plan > 0).sum() < n + m
    assert max(np.abs(plan.sum(1) - a).max(), np.abs(plan.sum(0) - b).max()) <= 1e-10 * a.sum()
    paid = plan[plan > 0] * cost[plan > 0]
    size = np.abs(f) @ a + np.abs(g) @ b
    close = {"rel": 0, "abs": 1e-8 * np.abs(paid).sum() + 1e-13 * size}
    assert result.cost.item() == pytest.approx(paid.sum(), **close)
    assert result.cost.item() == pytest.approx(expected, **close)
    assert 0 <= result.gap.item() <= close["abs"]
    assert f @ a + g @ b == pytest.approx(paid.sum(), **close)
    assert not (f[:, None] + g - cost > 1e-14 * (np.abs(f)[:, None] + np.abs(g))).any()


def assert_allocated(result, cost, capacity, per_row=1, row_mask=None):
    """Check one problem. Its costs are those that are minimised."""
    cost, columns = array(cost), result.columns.cpu().numpy()
    rows = np.ones(len(cost), bool) if row_mask is None else row_mask.cpu().numpy()
    capacity = np.broadcast_to(torch.as_tensor(capacity).cpu().numpy(), cost.shape[1])
    costs, bounds, of_rows, of_columns = _program(np.where(capacity > 0, cost[rows], np.inf), most=1)
    expected = None if rows.any() else 0
    if len(costs):
        expected = linprog(
            costs, of_columns, capacity, of_rows, [per_row] * rows.sum(), bounds, **PRECISE
        ).fun
    assert columns.shape == (len(cost), per_row)
    assert result.status == (Status.INFEASIBLE if expected is None else Status.OPTIMAL)
    assert (columns[~rows | (expected is None)] == -1).all()
    if expected is not None:
        assert (np.diff(columns[rows]) > 0).all()
        assert (np.bincount(columns[rows].ravel(), minlength=len(capacity)) <= capacity).all()
        paid = np.take_along_axis(cost[rows], columns[rows], 1)
        close = {"rel": 0, "abs": 1e-8 * np.abs(paid).sum() + 1e-12}
        assert paid.sum() == pytest.approx(expected, **close)
        assert result.total.item() == pytest.approx(expected, **close)
        assert 0 <= result.gap.item() <= close["abs"]
