"""An ε for each problem, a relative one, a penalty for each side, and Euclidean distances."""

import math

import numpy as np
import pytest
import torch

from unmat.transport import (
    dual_ascent,
    dual_ascent_implicit,
    sinkhorn,
    sinkhorn_divergence,
    sinkhorn_implicit,
)

from . import oracle
from .oracle import array, assert_solves, point_costs, weights
from .test_gradients import EXACT, leaves, marginals, readings

METRICS = ["sqeuclidean", "euclidean", "cosine", "dot"]
PAIRS = [(0.3, 2.0), (None, 0.5), (0.5, None)]


@pytest.mark.parametrize(("method", "unit"), [(sinkhorn, 0.1), (dual_ascent, 5.0)], ids=["kl", "l2"])
def test_each_stored_problem_has_its_own_epsilon(solver, method, unit):
    cost, epsilons = torch.rand(2, 2, 7, 9, device=solver), unit * torch.tensor([1.0, 3.0], device=solver)
    result = method(cost, epsilon=epsilons, tolerance=1e-5)
    for index in np.ndindex(2, 2):
        solve = oracle.entropic if method is sinkhorn else oracle.quadratic
        plan, value = solve(cost[index], None, None, epsilons[index[1]].item())
        assert np.abs(array(result.plan()[index]) - plan).sum() < 2e-4
        assert result.objective[index].item() == pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize(
    ("method", "unit"), [(sinkhorn_implicit, 0.3), (dual_ascent_implicit, 30.0)], ids=["kl", "l2"]
)
def test_a_batch_of_points_with_their_epsilons_is_like_its_parts(implicit_solver, method, unit):
    q, k = (torch.rand(2, size, 3, device=implicit_solver, requires_grad=True) for size in (7, 9))
    epsilons, options = [unit, 1e4 * unit], {"tolerance": None, "max_iterations": 3}

    def read(result):
        return result.objective, result.apply(k[0]), torch.autograd.grad(result.objective.sum(), q)[0]

    together = read(method(q, k, epsilon=torch.tensor(epsilons, device=implicit_solver), **options))
    for at, epsilon in enumerate(epsilons):
        alone = read(method(q, k, epsilon=epsilon, **options))
        torch.testing.assert_close([one[at] for one in together], [one[at] for one in alone])


def test_a_bad_epsilon_spoils_only_its_problem(solver):
    cost, epsilons = torch.rand(4, 3, 3, device=solver), torch.tensor([1, -1, math.nan, 1], device=solver)
    result = sinkhorn(cost, epsilon=epsilons, check=False)
    assert result.objective.isfinite().tolist() == result.converged.tolist() == [True, False, False, True]
    with pytest.raises(ValueError, match=r"epsilon must be .* problem \[1\]"):
        sinkhorn(cost, epsilon=epsilons)


@pytest.mark.parametrize("metric", METRICS)
def test_a_relative_epsilon_is_a_share_of_the_mean_cost_that_takes_part(device, metric):
    q, k = 30 * torch.rand(8, 3, device=device), 30 * torch.rand(6, 3, device=device)
    cost, a = point_costs(q, k, metric), weights(8, device=device)
    expected = oracle.entropic(cost, a, None, 0.2 * cost.mean().item())
    q, a = torch.cat([q, q[:1] * math.nan]), torch.cat([a, a[:1] * 0])
    options = {"epsilon": 0.2, "relative_epsilon": True, "tolerance": 1e-5}
    for result in (
        sinkhorn_implicit(q, k, a, metric=metric, **options),
        sinkhorn(point_costs(q, k, metric), a, **options),
    ):
        assert np.abs(array(result.plan()[:8]) - expected[0]).sum() < 1e-4
        assert result.objective.item() == pytest.approx(expected[1], rel=1e-5)


def test_a_relative_epsilon_leaves_out_forbidden_pairs_and_takes_costs_of_0(device):
    cost = torch.tensor([[1.0, math.inf, 2], [3, 1, 2], [2, 4, 1]], device=device)
    relative = sinkhorn(cost, epsilon=[0.5, 0.25], relative_epsilon=True)
    torch.testing.assert_close(relative.plan(), sinkhorn(cost, epsilon=[1.0, 0.5]).plan())
    point = torch.ones(1, 2, device=device)
    assert sinkhorn_divergence(point, point, epsilon=0.1, relative_epsilon=True) == 0


@pytest.mark.parametrize("relax", PAIRS, ids=str)
def test_a_penalty_for_each_side_agrees_with_pot(solver, relax):
    cost = torch.rand(11, 17, dtype=torch.float64, device=solver)
    a, b = 3 * weights(11, device=solver), weights(17, device=solver) / 2
    result = sinkhorn(cost, a, b, epsilon=0.2, relax=relax, tolerance=1e-11)
    assert_solves(result, cost, oracle.entropic(cost, a, b, 0.2, relax), 1e-7)
    assert result.iterations < 100


@pytest.mark.parametrize("side", [0, 1])
def test_a_side_that_keeps_its_constraint_needs_somewhere_to_send_its_mass(solver, side):
    cost, relax = torch.rand(3, 3, device=solver), [(None, 1.0), (1.0, None)][side]
    with pytest.raises(ValueError, match=f"{'ab'[side]} keeps its constraint"):
        sinkhorn(cost, **{"ba"[side]: torch.zeros(3, device=solver)}, epsilon=0.1, relax=relax)
    with pytest.raises(ValueError, match="keeps its constraint"):
        sinkhorn(cost.narrow(1 - side, 0, 0), epsilon=0.1, relax=relax)
    cost.select(1 - side, 0).fill_(math.inf)
    assert sinkhorn(cost, epsilon=0.1, relax=relax).plan().sum().item() == pytest.approx(1, abs=2e-3)
    with pytest.raises(ValueError, match="infeasible"):
        sinkhorn(cost.mT, epsilon=0.1, relax=relax)


@pytest.mark.parametrize(
    ("method", "epsilon", "options"),
    [
        (sinkhorn_implicit, 0.8, {"metric": "euclidean"}),
        (sinkhorn_implicit, 0.8, {"metric": "euclidean", "maximize": True, "relative_epsilon": True}),
        (sinkhorn_implicit, 0.8, {"relative_epsilon": True, "relax": 0.7}),
        *((sinkhorn_implicit, 0.8, {"relax": pair}) for pair in PAIRS),
        (dual_ascent_implicit, 8.0, {"metric": "euclidean"}),
        (dual_ascent_implicit, 8.0, {"metric": "cosine", "relative_epsilon": True}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_they_pass_gradcheck_as_does_epsilon(quick_solver, method, epsilon, options):
    def function(q, k, a, b, mass, u, v, more):
        given = marginals(a, b, mass, "relax" in options)
        result = method(2 * q - 1, 2 * k - 1, *given, epsilon=epsilon * (1 + more), **options, **EXACT)
        return torch.cat([reading.flatten() for reading in readings(result, u, v)])

    inputs = leaves(quick_solver, (2, 4, 2), (5, 2), (4,), (5,), (), (4, 2), (5, 1), (2,))
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, rtol=1e-5)


def test_stored_costs_and_the_divergence_pass_gradcheck_through_their_mean(device):
    def function(x, y, more):
        options = {"epsilon": 0.3 + more, "relative_epsilon": True, **EXACT}
        stored = sinkhorn(point_costs(x, y), **options)
        divergence = sinkhorn_divergence(
            x, y, weights(1, device=device).expand(3), metric="euclidean", relax=1.0, **options
        )
        return stored.cost, stored.plan(), divergence

    assert torch.autograd.gradcheck(function, leaves(device, (3, 2), (4, 2), ()))


@pytest.mark.parametrize(
    ("method", "epsilon"), [(sinkhorn_implicit, 0.3), (dual_ascent_implicit, 40.0)], ids=["kl", "l2"]
)
@pytest.mark.parametrize("depth", [3, 15])
def test_euclidean_distances_agree_with_pot_where_points_coincide(implicit_solver, method, epsilon, depth):
    q, k = (torch.rand(size, depth, device=implicit_solver) + 100 for size in (9, 12))
    k[:4] = q[:4]
    result = method(q.requires_grad_(), k, metric="euclidean", epsilon=epsilon, tolerance=1e-4)
    cost = point_costs(q, k, "euclidean")
    plan, value = (oracle.entropic if method is sinkhorn_implicit else oracle.quadratic)(
        cost, None, None, epsilon
    )
    assert_solves(result, cost, (plan, value), 5e-4)
    expected = torch.autograd.grad(cost, q, torch.from_numpy(plan).to(cost))
    torch.testing.assert_close(torch.autograd.grad(result.objective, q), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("maximize", [False, True])
def test_every_euclidean_reading_and_gradient_is_that_of_the_stored_costs(tensor_core_solver, maximize):
    q, k = leaves(tensor_core_solver, (7, 3), (9, 3), dtype=torch.float32)
    options, sign = {"epsilon": 0.5, "tolerance": 1e-5}, -1 if maximize else 1
    result = sinkhorn_implicit(q, k, metric="euclidean", maximize=maximize, **options)
    stored = sinkhorn(sign * point_costs(q, k, "euclidean").float(), **options, backend="reference")
    losses = [
        factor * one.cost + one.apply(k, normalize=True).square().sum()
        for one, factor in ((result, 1), (stored, sign))
    ]
    torch.testing.assert_close(
        *((loss, torch.autograd.grad(loss, (q, k))) for loss in losses), atol=1e-4, rtol=0
    )
    assert torch.equal(result.sample(seed=3), stored.sample(seed=3))


def test_the_euclidean_divergence_and_its_gradient_agree_with_geomloss(quick_solver):
    from geomloss import SamplesLoss

    x, y = leaves(quick_solver, (30, 3), (40, 3))
    expected = SamplesLoss(p=1, blur=0.2, scaling=0.9995, backend="tensorized")(x.cpu(), y.cpu())
    ours = sinkhorn_divergence(x, y, metric="euclidean", epsilon=0.2, tolerance=1e-9)
    assert ours.item() == pytest.approx(expected.item(), rel=2e-3)
    torch.testing.assert_close(
        torch.autograd.grad(ours, x), torch.autograd.grad(expected, x), atol=2e-5, rtol=0
    )
    with pytest.raises(ValueError, match="metric must be"):
        sinkhorn_divergence(x, y, metric="dot", epsilon=1.0)
