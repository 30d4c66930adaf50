"""Answers from POT and from the definitions, in float64 on the CPU."""

import copy
import functools
import pickle
import warnings

import numpy as np
import ot
import torch


def array(tensor):
    return tensor.detach().double().cpu().numpy()


def weights(*shape, device="cpu", dtype=torch.float64):
    values = torch.rand(shape, dtype=dtype, device=device) + 0.2
    return values / values.sum(-1, keepdim=True)


def point_costs(q, k, metric="sqeuclidean"):
    q, k = q.double(), k.double()
    if metric == "sqeuclidean":
        return (q[..., :, None, :] - k[..., None, :, :]).square().sum(-1)
    if metric == "euclidean":
        return torch.linalg.vector_norm(q[..., :, None, :] - k[..., None, :, :], dim=-1)
    if metric == "cosine":
        q, k = (torch.nn.functional.normalize(side, dim=-1, eps=1e-300) for side in (q, k))
        return 1 - q @ k.mT
    return q @ k.mT


def _marginals(cost, a, b):
    return [
        np.full(size, 1 / size) if w is None else array(w) for w, size in zip((a, b), cost.shape, strict=True)
    ]


def _kl(p, q):
    return (p[p > 0] * np.log(p[p > 0] / q[p > 0])).sum() - p.sum() + q.sum()


def _remembered(oracle):
    """Each implementation asks for the same problem."""
    answers = {}

    @functools.wraps(oracle)
    def remembering(*arguments, **options):
        key = pickle.dumps(([array(x) if isinstance(x, torch.Tensor) else x for x in arguments], options))
        if key not in answers:
            answers[key] = oracle(*arguments, **options)
        return copy.deepcopy(answers[key])

    return remembering


@_remembered
def entropic(cost, a, b, epsilon, relax=None):
    """Return POT's plan and its primal value."""
    cost = np.minimum(array(cost), 1e200)
    a, b = _marginals(cost, a, b)
    of_a, of_b = relax if isinstance(relax, tuple) else (relax, relax)
    with warnings.catch_warnings(action="ignore"):
        if relax is None:
            plan = ot.sinkhorn(a, b, cost, epsilon, method="sinkhorn_log", stopThr=1e-13, numItermax=20000)
        else:
            plan = ot.unbalanced.sinkhorn_unbalanced(
                a, b, cost, epsilon, (of_a or np.inf, of_b or np.inf), stopThr=1e-14, numItermax=20000
            )
    value = (plan * cost).sum() + epsilon * _kl(plan, np.outer(a, b))
    return plan, value + (of_a or 0) * _kl(plan.sum(1), a) + (of_b or 0) * _kl(plan.sum(0), b)


@_remembered
def quadratic(cost, a, b, epsilon):
    """Return POT's plan and its primal value."""
    cost = np.minimum(array(cost), 1e6)
    a, b = _marginals(cost, a, b)
    with warnings.catch_warnings(action="ignore"):
        plan = ot.smooth.smooth_ot_semi_dual(
            a, b, cost, epsilon, reg_type="l2", stopThr=1e-16, numItermax=5000
        )
    return plan, (plan * cost).sum() + epsilon / 2 * (plan**2).sum()


def assert_solves(result, cost, expected, error):
    """Compare one problem's plan, in L1, and its values with an oracle's."""
    plan, value = expected
    costs = np.nan_to_num(array(cost), posinf=0)
    assert result.converged
    assert np.abs(array(result.plan()) - plan).sum() <= error
    scale = max(1, np.abs(costs).max())
    assert abs(result.objective.item() - value) <= error * scale
    assert abs(result.cost.item() - (plan * costs).sum()) <= error * scale


def marginal_error(plan, a=None, b=None):
    plan = plan.double()
    n, m = plan.shape[-2:]
    rows, cols = plan.sum(-1) - (1 / n if a is None else a), plan.sum(-2) - (1 / m if b is None else b)
    return (rows.abs().sum(-1) + cols.abs().sum(-1)) / (1 if a is None else a.sum(-1))
