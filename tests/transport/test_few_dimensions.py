"""The GPU's pass over points of few dimensions, which skips tiles, and the coarse solves before it."""

import math

import pytest
import torch

from unmat.transport import epsilon_schedule, sinkhorn, sinkhorn_divergence, sinkhorn_implicit
from unmat.transport._cuda import few_dimensions, implicit, logsumexp_direct
from unmat.transport._cuda.morton_keys import morton_order

from .oracle import point_costs, weights


def true_error(result, q, k, a, b, epsilon, metric="sqeuclidean"):
    """Of both marginals of the plan that the potentials give."""
    exponents = (result.f.double()[..., None] + result.g[..., None, :] - point_costs(q, k, metric)) / epsilon
    plan = (a[..., None] * b[..., None, :] * exponents.exp()).nan_to_num(0)
    return (plan.sum(-1) - a).abs().sum(-1) + (plan.sum(-2) - b).abs().sum(-1)


@pytest.fixture
def passes(monkeypatch):
    made, bind = [], logsumexp_direct.DirectPass.bind
    monkeypatch.setattr(
        logsumexp_direct.DirectPass, "bind", lambda own, *rest: made.append(own) or bind(own, *rest)
    )
    return made


def skipped_share(one, epsilon):
    gaps = one.memory[: 4 * one.bundles * one.tiles].view(torch.float32)
    return (gaps < -one.unseen_bits * epsilon * math.log(2)).double().mean()


@pytest.mark.parametrize(("metric", "depth"), [("sqeuclidean", 1), ("sqeuclidean", 3), ("euclidean", 7)])
def test_most_tiles_are_skipped_and_the_error_is_still_true(direct_solver, passes, metric, depth):
    n, m = (150, 520) if direct_solver == "cpu" else (3000, 5200)
    q, k = (torch.rand(size, 1) * torch.ones(depth) + 0.01 * torch.randn(size, depth) for size in (n, m))
    q, k = q.to(direct_solver), (k + 0.1 * (metric == "sqeuclidean")).to(direct_solver)
    a, b, epsilon = weights(n, device=direct_solver), weights(m, device=direct_solver), 1e-3 * depth
    result = sinkhorn_implicit(q, k, a, b, metric=metric, epsilon=epsilon, tolerance=0.02)
    error = true_error(result, q, k, a, b, epsilon, metric)
    assert result.marginal_error.item() == pytest.approx(error.item(), abs=3e-4)
    assert all(skipped_share(one, epsilon) > 0.3 for one in passes)
    assert len(passes) == 2


@pytest.mark.parametrize("m", [700, 2100])
def test_skipped_tiles_come_back_when_the_potentials_move(direct_solver, passes, m):
    """Plain rounds at an ε that jumps about, with a first one that leaves most of the columns no mass."""
    q, k = torch.rand(2, 40, 2, device=direct_solver) ** 3, torch.rand(2, m, 2, device=direct_solver)
    b = weights(2, m, device=direct_solver) * (torch.arange(m, device=direct_solver) % 3 > 0)
    k[:, ::3] = math.nan
    epsilons = (1e-3, 1e-3, 1e-3, 0.05, *epsilon_schedule(0.01, 1e-3), 1e-3)
    options = {"b": b / b.sum(1, True), "epsilon": epsilons, "tolerance": None, "max_iterations": 10}
    result = sinkhorn_implicit(q, k, metric="euclidean", **options)
    expected = sinkhorn(point_costs(q, k, "euclidean"), **options, backend="reference")
    torch.testing.assert_close(
        (result.f, result.g), (expected.f.float(), expected.g.float()), atol=3e-6, rtol=0
    )
    assert skipped_share(passes[0], 1e-3) > 0.1


@pytest.mark.parametrize("relax", [None, (None, 0.3)], ids=str)
def test_clusters_of_points_give_the_start(direct_solver, monkeypatch, relax):
    q, k = torch.rand(2, 203, 2, device=direct_solver), torch.rand(2, 180, 2, device=direct_solver) ** 2 + 0.5
    a = weights(2, 203, device=direct_solver)
    a[1, :50], q[1, :50] = 0, math.nan
    options = {"a": a / a.sum(1, True), "epsilon": 0.01, "relax": relax, "tolerance": 0.02}
    expected = sinkhorn_implicit(q, k, **options, backend="reference")
    monkeypatch.setattr(few_dimensions, "MIN_COARSENED_COSTS", 10_000)
    monkeypatch.setattr(few_dimensions, "MIN_COARSENED_LINES", 100)
    result = sinkhorn_implicit(q, k, **options)
    assert (result.iterations < expected.iterations).all()
    torch.testing.assert_close(result.objective, expected.objective, atol=0, rtol=1e-3)
    assert (sinkhorn_implicit(q, k, **options, init=result).iterations == 0).all()


def test_the_divergence_agrees_with_the_reference(direct_solver):
    x, y = torch.rand(70, 3, device=direct_solver), torch.rand(90, 3, device=direct_solver) + 0.2
    ours, expected = (
        sinkhorn_divergence(x, y, epsilon=0.05, backend=name) for name in ("kernel", "reference")
    )
    assert ours.item() == pytest.approx(expected.item(), rel=1e-4)
    assert sinkhorn_divergence(x, x, epsilon=0.05) == 0


def test_what_float32_cannot_resolve_goes_on_in_float64(direct_solver, monkeypatch):
    monkeypatch.setattr(implicit, "ROUNDS_PER_WAIT", 2)
    q, k = (
        torch.rand(2, 8, 2, device=direct_solver) + 1e4 * (torch.arange(8, device=direct_solver) % 2)[:, None]
    )
    result, a = sinkhorn_implicit(q, k, epsilon=0.2), torch.full((8,), 1 / 8, device=direct_solver)
    assert (result.plan().sum(0) - a).abs().sum() <= 1.01e-3
    k[3] = math.inf
    with pytest.raises(ValueError, match="k must be finite"):
        sinkhorn_implicit(q, k, epsilon=0.2)


def test_sorted_points_are_near_their_neighbours(direct_solver):
    points, live = (
        torch.rand(2, 1000, 2, device=direct_solver) + 50,
        torch.rand(2, 1000, device=direct_solver) < 0.9,
    )
    points[~live] = math.nan
    for own, order, is_live in zip(points, morton_order(points, live.double()), live, strict=True):
        assert order.sort().values.tolist() == list(range(1000))
        assert own[order[: is_live.sum()]].diff(dim=0).norm(dim=1).mean() < 0.06
