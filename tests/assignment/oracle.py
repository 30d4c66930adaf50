"""Checks of a result against SciPy and against its own duals, in float64."""

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from unmat.assignment import Status


def optimum(cost, maximize=False, cost_limit=None):
    """SciPy's least (or greatest) objective, or None if there is no matching."""
    cost = -cost if maximize else cost
    if cost_limit is not None:  # Each row gets a column of its own, for staying unmatched.
        limit = -cost_limit if maximize else cost_limit
        cost = np.hstack([cost - limit, np.where(np.eye(len(cost), dtype=bool), 0, np.inf)])
    try:
        total = cost[linear_sum_assignment(cost)].sum()
    except ValueError:
        return None
    return -total if maximize else total


def point_costs(q, k, metric):
    q, k = q.detach().cpu().double().numpy(), k.detach().cpu().double().numpy()
    return torch.from_numpy(q @ k.T if metric == "dot" else cdist(q, k, metric))


def assert_optimal(result, cost, *, rel=1e-9, row_mask=None, col_mask=None, **options):
    """Check every problem of a batch: the pairs, the total, and the duals' proof."""
    cost = cost.detach().cpu().double().numpy()
    fields = {
        name: getattr(result, name).detach().cpu().numpy()
        for name in ("columns", "rows", "row_duals", "col_duals", "total", "gap", "status")
    }
    rows = np.ones(cost.shape[:-1], bool) if row_mask is None else row_mask.cpu().numpy()
    cols = np.ones((*cost.shape[:-2], cost.shape[-1]), bool) if col_mask is None else col_mask.cpu().numpy()
    for index in np.ndindex(cost.shape[:-2]):
        one = {name: values[index] for name, values in fields.items()}
        _assert_one(one, cost[index], rows[index], cols[index], rel, **options)


def _assert_one(one, cost, row_mask, col_mask, rel, maximize=False, cost_limit=None, tolerance=0.0):
    columns, rows, u, v = one["columns"], one["rows"], one["row_duals"], one["col_duals"]
    part = cost[row_mask][:, col_mask]
    best = optimum(part, maximize, cost_limit)
    if best is None:
        assert one["status"] == Status.INFEASIBLE
        assert (columns == -1).all()
        assert (rows == -1).all()
        return
    assert one["status"] in ((Status.OPTIMAL, Status.WITHIN_TOLERANCE) if tolerance else (Status.OPTIMAL,))

    (matched,) = np.nonzero(columns >= 0)
    assert (rows[columns[matched]] == matched).all()
    assert (rows >= 0).sum() == len(matched)
    assert row_mask[matched].all()
    assert col_mask[columns[matched]].all()
    assert cost_limit is not None or len(matched) == min(part.shape)

    sign, limit, paid = -1 if maximize else 1, cost_limit or 0, cost[matched, columns[matched]]
    scale = np.abs(paid).sum() + abs(limit) * min(part.shape)
    excess = sign * ((paid - limit).sum() - best)
    assert one["total"] == pytest.approx(paid.sum(), rel=0, abs=rel * scale)
    assert excess <= rel * scale + tolerance * min(part.shape)
    assert excess <= rel * scale + one["gap"]
    assert 0 <= one["gap"] <= rel * scale + tolerance * min(part.shape)

    rounding = rel * scale + 1e-15 * (np.abs(u).sum() + np.abs(v).sum())
    slack = sign * (part - limit - u[row_mask, None] - v[None, col_mask])
    assert slack.min(initial=0) >= -rounding
    assert sign * ((paid - limit).sum() - u.sum() - v.sum()) == pytest.approx(one["gap"], rel=0, abs=rounding)
    assert not u[~row_mask].any()
    assert not v[~col_mask].any()
    # A side that need not be matched in full proves nothing unless its duals have the right sign.
    for duals, size in ((u, part.shape[0]), (v, part.shape[1])):
        if cost_limit is not None or size > min(part.shape):
            assert (sign * duals).max(initial=0) <= rounding
