"""Both methods on points, and what is read from their results."""

import math

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from unmat.transport import (
    dual_ascent,
    dual_ascent_implicit,
    epsilon_schedule,
    sinkhorn,
    sinkhorn_divergence,
    sinkhorn_implicit,
)
from unmat.transport._cuda import logsumexp_sm90

from . import oracle
from .oracle import array, assert_solves, marginal_error, point_costs, weights

METHODS = pytest.mark.parametrize(
    ("method", "epsilon"), [(sinkhorn_implicit, 0.7), (dual_ascent_implicit, 150.0)], ids=["kl", "l2"]
)
ORACLES = {sinkhorn_implicit: oracle.entropic, dual_ascent_implicit: oracle.quadratic}
STORED = {sinkhorn_implicit: sinkhorn, dual_ascent_implicit: dual_ascent}


def clouds(n, m, depth, device, dtype=torch.float32, batch=()):
    q, k = (torch.randn(*batch, size, depth, device=device) / max(depth, 1) ** 0.5 for size in (n, m))
    return q.to(dtype), (k + 0.1).to(dtype)


@METHODS
@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine", "dot"])
def test_every_metric_agrees_with_pot(implicit_solver, method, epsilon, metric, maximize):
    q, k = clouds(19, 26, 5, implicit_solver)
    a, b = weights(19, device=implicit_solver), weights(26, device=implicit_solver)
    result = method(q, k, a, b, metric=metric, maximize=maximize, epsilon=epsilon, tolerance=1e-4)
    cost, sign = point_costs(q, k, metric), -1 if maximize else 1
    plan, value = ORACLES[method](sign * cost, a, b, epsilon)
    assert_solves(result, cost, (plan, sign * value), 5e-4)
    slack = sign * (result.f[:, None] + result.g - cost)
    rebuilt = (
        a[:, None] * b * (slack / epsilon).exp() if method is sinkhorn_implicit else slack.relu() / epsilon
    )
    assert np.abs(array(rebuilt) - plan).sum() < 5e-4


@METHODS
@pytest.mark.parametrize(
    ("depth", "dtype"),
    [
        *((depth, torch.float32) for depth in (0, 1, 17, 64, 100, 200)),
        *((depth, torch.bfloat16) for depth in (3, 32, 64, 128, 130)),
        *((20, dtype) for dtype in (torch.float16, torch.float64)),
    ],
    ids=str,
)
def test_every_depth_and_dtype_takes_the_references_steps(tensor_core_solver, method, epsilon, depth, dtype):
    q, k = clouds(70, 300, depth, tensor_core_solver, dtype)
    options = {
        "epsilon": epsilon * (1 if method is sinkhorn_implicit else 20),
        "tolerance": None,
        "max_iterations": 1,
    }
    result = method(q, k, **options)
    expected = STORED[method](point_costs(q, k), **options, backend="reference")
    error = 1e-11 if dtype == torch.float64 else 2e-5
    close = {"atol": error, "rtol": error, "check_dtype": False}
    torch.testing.assert_close(
        (result.f, result.g, result.cost), (expected.f, expected.g, expected.cost), **close
    )
    torch.testing.assert_close(70 * result.apply(k), 70 * expected.apply(k), **close)


@METHODS
def test_a_ragged_batch_is_solved_like_its_parts(implicit_solver, method, epsilon):
    q, k = clouds(12, 15, 4, implicit_solver, batch=(2,))
    a, b = (torch.ones(2, size, device=implicit_solver) for size in (12, 15))
    a[1, 7:], b[1, :5], q[1, 7:], k[1, :5] = 0, 0, math.nan, math.inf
    result = method(q, k, a / a.sum(1, True), b / b.sum(1, True), epsilon=epsilon / 2, tolerance=1e-4)
    for at, rows, cols in ((0, slice(None), slice(None)), (1, slice(7), slice(5, None))):
        cost = point_costs(q[at, rows], k[at, cols])
        plan, value = ORACLES[method](cost, None, None, epsilon / 2)
        assert result.objective[at].item() == pytest.approx(value, abs=1e-3)
        np.testing.assert_allclose(array(result.apply(k)[at, rows]), plan @ array(k[at, cols]), atol=2e-4)
    assert not result.apply(k, normalize=True)[1, 7:].any()
    assert (result.sample(seed=1)[1, 7:] == -1).all()
    assert (result.sample(seed=1)[1, :7] >= 5).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("shift", "scale"), [(50.0, 1.0), (0.0, 2.0**40), (0.0, 2.0**-40)])
def test_far_huge_and_tiny_clouds_lose_no_accuracy(implicit_solver, dtype, shift, scale):
    q, k = ((side * scale + shift).to(dtype) for side in clouds(20, 24, 3, implicit_solver))
    result = sinkhorn_implicit(q, k, epsilon=0.7 * scale**2, tolerance=1e-5)
    plan, _ = oracle.entropic(point_costs(q, k) / scale**2, None, None, 0.7)
    assert np.abs(array(result.plan()) - plan).sum() < 1e-4
    barycentres = result.apply(torch.eye(24, device=implicit_solver), normalize=True)
    assert np.abs(array(barycentres) / 20 - plan).sum() < 1e-4


@METHODS
def test_float32_points_reach_the_tolerance_where_float32_products_cannot(implicit_solver, method, epsilon):
    """Two clusters, so far apart that the distances within one are below the rounding of a product."""
    q, k = clouds(16, 16, 3, implicit_solver)
    q[8:] += 3000
    k[8:] += 3000
    result = method(q, k, epsilon=epsilon / (1 if method is sinkhorn_implicit else 4), tolerance=1e-3)
    assert marginal_error(result.plan()) <= 1.01e-3
    assert marginal_error(result.apply(torch.eye(16, device=implicit_solver))) <= 1.01e-3


def test_relaxed_points_agree_with_pot(implicit_solver):
    q, k = clouds(14, 18, 3, implicit_solver)
    a, b = 2 * weights(14, device=implicit_solver), weights(18, device=implicit_solver)
    result = sinkhorn_implicit(q, k, a, b, epsilon=epsilon_schedule(2, 0.5), relax=0.8, tolerance=1e-5)
    cost = point_costs(q, k)
    plan, value = oracle.entropic(cost, a, b, 0.5, 0.8)
    assert_solves(result, cost, (plan, value), 1e-4)
    np.testing.assert_allclose(array(result.apply(q, transpose=True)), plan.T @ array(q), atol=1e-5)


@METHODS
@pytest.mark.parametrize("width", [0, 3, 150])
def test_apply_multiplies_by_the_plan(implicit_solver, method, epsilon, width):
    q, k = clouds(70, 140, 3, implicit_solver, batch=(2,))
    result = method(q, k, epsilon=epsilon, tolerance=None, max_iterations=2)
    for transpose, plan in ((False, result.plan().double()), (True, result.plan().double().mT)):
        v = torch.randn(plan.shape[2], width, device=implicit_solver)
        expected, mass = plan @ v.double(), plan.sum(2, keepdim=True)
        torch.testing.assert_close(
            result.apply(v, transpose=transpose), expected.float(), atol=1e-6, rtol=1e-4
        )
        scaled = torch.where(mass > 0, expected / mass, 0).float()
        torch.testing.assert_close(
            result.apply(v, transpose=transpose, normalize=True), scaled, atol=1e-3, rtol=0
        )


@METHODS
def test_samples_follow_the_plans_rows(implicit_solver, method, epsilon):
    q, k = clouds(2, 70, 2, implicit_solver)
    scale = 1 if method is sinkhorn_implicit else 300
    result = method(q.repeat(500, 1), k, epsilon=epsilon * scale, tolerance=None, max_iterations=2)
    drawn, plan = result.sample(seed=5), result.plan()
    assert (plan.gather(1, drawn[:, None]) > 0).all()
    for row in range(2):
        expected = array(plan[row] / plan[row].sum()).reshape(7, 10).sum(1)
        counts = array(drawn[row::2].bincount(minlength=70)).reshape(7, 10).sum(1)
        assert chisquare(counts, 500 * expected / expected.sum()).pvalue > 1e-4
    assert torch.equal(result.sample(seed=5), drawn)
    assert not torch.equal(result.sample(seed=2**64 - 1), drawn)


@METHODS
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine", "dot"])
def test_a_point_that_is_not_finite_is_named(implicit_solver, method, epsilon, value, metric):
    q, k = clouds(6, 7, 3, implicit_solver, batch=(2,))
    k[1, 2, 0] = value
    options = {"epsilon": 3 * epsilon, "metric": metric}
    with pytest.raises(ValueError, match=r"k must be finite.* problem \[1\]"):
        method(q, k, **options)
    result = method(q, k, **options, check=False)
    assert result.converged.tolist() == [True, False]
    assert result.cost.isnan().tolist() == [False, True]


@METHODS
def test_one_point_against_itself_costs_nothing(implicit_solver, method, epsilon):
    point = torch.tensor([[0.3, -7.1]], device=implicit_solver)
    assert method(point, point, epsilon=epsilon).cost.item() == 0
    assert sinkhorn_implicit(point, point, epsilon=0.1).objective.item() == 0
    assert sinkhorn_divergence(point, point, epsilon=0.1).item() == 0


@pytest.mark.parametrize("reach", [None, 1.5])
def test_the_divergence_and_its_gradient_agree_with_geomloss(quick_solver, reach):
    from geomloss import SamplesLoss

    x, y = (side.requires_grad_() for side in clouds(30, 40, 3, quick_solver, torch.float64))
    a, b = weights(30, device=quick_solver), weights(40, device=quick_solver)
    # GeomLoss halves the squared distances, and takes ε and the penalty as lengths.
    theirs = SamplesLoss(blur=0.6, reach=reach, scaling=0.9995, backend="tensorized")
    expected = 2 * theirs(a.cpu(), x.cpu(), b.cpu(), y.cpu())
    relax = None if reach is None else 2 * reach**2
    ours = sinkhorn_divergence(x, y, a, b, epsilon=2 * 0.6**2, relax=relax, tolerance=1e-9)
    assert ours.item() == pytest.approx(expected.item(), rel=1e-3)
    if reach is None:
        torch.testing.assert_close(
            torch.autograd.grad(ours, x), torch.autograd.grad(expected, x), atol=2e-5, rtol=0
        )


def test_the_divergence_is_zero_for_equal_sets_and_positive_otherwise(implicit_solver):
    x, y = clouds(10, 12, 2, implicit_solver)
    assert sinkhorn_divergence(x, x, epsilon=1.0).item() == 0
    assert sinkhorn_divergence(x, y, epsilon=1.0).item() > 0


def test_the_relaxed_divergence_of_unequal_masses_is_that_of_pots_values(device):
    x, y = clouds(10, 12, 2, device, torch.float64)
    a, b = 2 * weights(10, device=device), weights(12, device=device)
    pairs = ((x, y, a, b), (x, x, a, a), (y, y, b, b))
    across, left, right = (oracle.entropic(point_costs(p, r), *w, 0.5, 1.0)[1] for p, r, *w in pairs)
    ours = sinkhorn_divergence(x, y, a, b, epsilon=0.5, relax=1.0, tolerance=1e-10)
    assert ours.item() == pytest.approx(across - (left + right) / 2 + 0.25)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("epsilon", [1e25, 0.3, 2e-3])
def test_totals_are_right_whether_or_not_the_last_round_was_a_good_guess(
    tensor_core_solver, dtype, maximize, epsilon
):
    q, k = clouds(40, 600, 2, tensor_core_solver, dtype)
    q, k = ((side * 64).round() / 64 for side in (q, k + 1))  # so that one plane holds them too
    b = weights(600, device=tensor_core_solver) * (torch.arange(600, device=tensor_core_solver) >= 300)
    options = {
        "b": b / b.sum(),
        "metric": "dot",
        "maximize": maximize,
        "epsilon": epsilon,
        "tolerance": None,
        "max_iterations": 4,
    }
    result, expected = (sinkhorn_implicit(q, k, **options, backend=name) for name in ("kernel", "reference"))
    error = 2e-5 + 5e-6 * epsilon
    torch.testing.assert_close((result.f, result.g), (expected.f, expected.g), atol=error, rtol=0)


@pytest.mark.parametrize(("depth", "dtype"), [(40, torch.bfloat16), (128, torch.float32)], ids=str)
def test_lines_longer_than_the_pipeline_of_copies(tensor_core_solver, depth, dtype, monkeypatch):
    monkeypatch.setattr(logsumexp_sm90, "_quickest_pieces", lambda *_: 1)
    q, k = clouds(3, 1100, depth, tensor_core_solver, dtype)
    options = {"epsilon": 0.3, "tolerance": None, "max_iterations": 1}
    result, expected = (sinkhorn_implicit(q, k, **options, backend=name) for name in ("kernel", "reference"))
    torch.testing.assert_close((result.f, result.g), (expected.f, expected.g), atol=1e-5, rtol=0)


@pytest.mark.parametrize("distance", [30, 3000])
def test_clouds_far_from_each_other_reach_the_tolerance(implicit_solver, distance):
    q, k = clouds(12, 14, 3, implicit_solver)
    result = sinkhorn_implicit(
        q, k + distance, epsilon=epsilon_schedule(4 * distance, 1, decay=0.8), tolerance=1e-4
    )
    assert marginal_error(result.plan()) <= 1.1e-4
