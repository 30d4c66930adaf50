"""An ε or a cost so large that the other is lost in its rounding."""

import warnings

import pytest
import torch

from unmat.transport import sinkhorn, sinkhorn_divergence, sinkhorn_implicit

from . import oracle
from .oracle import point_costs, weights


def series(cost, a, b, epsilon):
    """The objective for masses of 1, to the first order in 1/ε."""
    cost, a, b = cost.double(), a.double() / a.double().sum(), b.double() / b.double().sum()
    mean = a @ cost @ b
    return mean - a @ (cost - (cost @ b)[:, None] - a @ cost + mean).square() @ b / (2 * epsilon)


@pytest.mark.parametrize("epsilon", [1e3, 1e6, 1e12, 1e20, 1e30])
@pytest.mark.parametrize("given", [None, torch.float32, torch.float64], ids=str)
def test_the_objective_of_stored_costs_tends_to_their_mean(solver, epsilon, given):
    cost = torch.rand(2, 9, 37, device=solver)
    a, b = (weights(size, device=solver, dtype=given) if given else None for size in (9, 37))
    result = sinkhorn(cost, a, b, epsilon=epsilon, tolerance=None, max_iterations=5)
    sides = (a, b) if given else (cost.new_ones(9), cost.new_ones(37))
    assert result.objective.tolist() == pytest.approx(
        [series(one, *sides, epsilon).item() for one in cost], abs=3e-5
    )


@pytest.mark.parametrize("epsilon", [1e6, 1e20])
@pytest.mark.parametrize(("metric", "maximize"), [("sqeuclidean", False), ("cosine", True), ("dot", False)])
def test_so_do_the_objective_and_cost_of_points_with_their_gradients(
    implicit_solver, epsilon, metric, maximize
):
    q, k = (torch.rand(size, 3, device=implicit_solver, requires_grad=True) for size in (9, 37))
    raw = [weights(size, device=implicit_solver, dtype=torch.float32).requires_grad_() for size in (9, 37)]
    a, b = (side / side.sum() for side in raw)
    result = sinkhorn_implicit(q, k, a, b, metric=metric, maximize=maximize, epsilon=epsilon)
    found = [
        (value, *torch.autograd.grad(value, (q, k, *raw), retain_graph=True))
        for value in (result.objective, result.cost, a.double() @ point_costs(q, k, metric) @ b.double())
    ]
    for ours in found[:2]:
        torch.testing.assert_close(ours, found[2], atol=2e-5, rtol=0, check_dtype=False)


def test_tiny_costs_are_the_same_case_and_leave_their_batch_alone(solver):
    cost, ones = torch.rand(9, 11, dtype=torch.float64, device=solver), torch.ones(11, device=solver)
    found = sinkhorn(torch.stack([cost * 1e-20, cost]), epsilon=0.2, tolerance=1e-9).objective.tolist()
    expected = series(cost * 1e-20, ones[:9], ones, 0.2).item(), oracle.entropic(cost, None, None, 0.2)[1]
    assert found == pytest.approx(expected, rel=1e-8, abs=0)


def test_an_objective_that_is_small_by_chance_keeps_its_value(solver):
    cost = torch.rand(9, 11, dtype=torch.float64, device=solver)
    shift = oracle.entropic(cost, None, None, 0.1)[1] - 1e-4
    assert sinkhorn(cost - shift, epsilon=0.1, tolerance=1e-9).objective.item() == pytest.approx(
        1e-4, rel=1e-6
    )


@pytest.mark.parametrize("epsilon", [1e8, 1e20])
@pytest.mark.parametrize("masses", [(1, 1), (2, 0.7)], ids=str)
def test_a_relaxed_objective_tends_to_that_of_the_product_plan(solver, epsilon, masses):
    cost = torch.rand(9, 11, device=solver)
    a, b = (mass * weights(size, device=solver) for mass, size in zip(masses, (9, 11), strict=True))
    # Each marginal is its weights times the other side's mass.
    penalties = sum(
        own * (other * torch.tensor(other).log() - other + 1) for own, other in (masses, masses[::-1])
    )
    expected = a @ cost.double() @ b + 0.8 * penalties
    found = sinkhorn(cost, a, b, epsilon=epsilon, relax=0.8, tolerance=1e-5).objective
    assert found.item() == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("epsilon", [1e5, 1e12, 1e30])
@pytest.mark.parametrize("mass", [1, 3])
def test_the_divergence_tends_to_the_squared_distance_of_the_means(quick_solver, epsilon, mass):
    x, y = torch.rand(20, 2, device=quick_solver), torch.rand(30, 2, device=quick_solver) + 0.5
    a, b = (weights(size, device=quick_solver, dtype=torch.float32) for size in (20, 30))
    expected = mass * (a @ x - b @ y).square().sum().item()
    assert sinkhorn_divergence(x, y, mass * a, mass * b, epsilon=epsilon).item() == pytest.approx(
        expected, abs=2e-5
    )


def test_a_relaxed_plan_that_moves_almost_nothing_warns_and_names_the_costs_scale(implicit_solver):
    q, k = 0.01 * torch.rand(2, 2, 8, 1, device=implicit_solver)
    k[1] += 11.3
    with pytest.warns(UserWarning, match=r"almost no mass in problem \[1\].*e-27 of.*relax=1 .*about 128"):
        sinkhorn_implicit(q, k, epsilon=0.1, relax=1.0)
    with warnings.catch_warnings(action="error", category=UserWarning):
        sinkhorn_implicit(q, k, epsilon=0.1, relax=1.0, check=False)
        sinkhorn_implicit(q, k, epsilon=1.0, relax=20.0)
