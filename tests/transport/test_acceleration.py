"""With a tolerance and one ε, the solvers anneal and take momentum."""

import math

import numpy as np
import pytest
import torch

from unmat.transport import (
    _retry,
    dual_ascent,
    dual_ascent_implicit,
    sinkhorn,
    sinkhorn_divergence,
    sinkhorn_implicit,
)

from . import oracle
from .oracle import array, marginal_error, point_costs, weights


def apart(n, m, device="cpu", depth=2):
    """Two clouds of different shapes, whose mass has far to go."""
    return torch.rand(n, depth).square().to(device), (0.3 * torch.randn(m, depth) + 0.5).to(device)


@pytest.fixture(scope="module", params=[None, 1.0, (None, 0.5)], ids=str)
def plainly(request):
    """A penalty, some costs, and what a schedule of one ε gives on a CPU."""
    torch.manual_seed(0)
    cost = point_costs(*apart(12, 16)).float()
    return request.param, cost, sinkhorn(cost, epsilon=[5e-4], relax=request.param, max_iterations=10**5)


def test_a_small_epsilon_takes_a_fifth_of_the_plain_iterations(plainly, solver):
    relax, cost, plain = plainly
    result = sinkhorn(cost.to(solver), epsilon=5e-4, relax=relax)
    assert result.iterations.item() < plain.iterations.item() / 5
    assert (result.plan().cpu() - plain.plan()).abs().sum() < 0.02
    assert result.objective.item() == pytest.approx(plain.objective.item(), rel=2e-4)
    assert relax is not None or marginal_error(result.plan()) < 1.05e-3


@pytest.mark.parametrize("shape", [(9, 4, 4), (3, 20, 12), (1, 64, 60)], ids=str)
@pytest.mark.parametrize("iterations", [7, 40])
def test_each_problem_of_a_batch_takes_the_references_steps(solver, shape, iterations):
    batch, n, m = shape
    cost = torch.stack([point_costs(*apart(n, m, solver)) for _ in range(batch)]).float()
    options = {
        "epsilon": torch.logspace(-2.5, -1, batch, device=solver),
        "max_iterations": iterations,
        "check": False,
    }
    result, expected = sinkhorn(cost, **options), sinkhorn(cost, **options, backend="reference")
    assert torch.equal(result.iterations, expected.iterations)
    torch.testing.assert_close((result.f, result.g), (expected.f, expected.g), atol=2e-4, rtol=0)


@pytest.mark.parametrize("method", [sinkhorn_implicit, dual_ascent_implicit])
def test_points_anneal_too(implicit_solver, method):
    q, k = apart(9, 11, implicit_solver)
    result = method(q, k, epsilon=1e-3 if method is sinkhorn_implicit else 0.01, tolerance=0.01)
    assert result.iterations < 150
    assert marginal_error(result.plan()) <= 0.0105


def _hard_problem(seed):
    """Return costs, weights and options of many kinds."""
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    n, m = map(int, random.integers(2, 50, 2))
    cost = [
        torch.rand(n, m),
        point_costs(*apart(n, m, depth=1 + seed % 3)),
        torch.randint(3, (n, m)),
        torch.randn(n, m).exp(),
    ][seed % 4].double()
    if random.random() < 0.3:
        cost[torch.rand(n, m) < 0.3] = random.choice([1e9, math.inf])
    if random.random() < 0.3:
        cost += 1e4 * torch.randn(m)
    a, b = ((random.choice([0, 1, 8]) * torch.randn(size).double()).softmax(0) for size in (n, m))
    relax = [None, None, None, 3.0, (0.1, None)][random.integers(5)]
    return (
        (cost, a, b),
        10 ** random.uniform(-3.5, 0),
        {"relax": relax, "tolerance": random.choice([0.1, 1e-3, 1e-8])},
    )


def test_it_converges_wherever_plain_iterations_do():
    solved = 0
    for seed in (
        *range(400),
        697,
        1261,
        5681,
        6360,
        6561,
        9339,
    ):  # Unguarded momentum cycles on the last ones.
        problem, epsilon, options = _hard_problem(seed)
        if (plain := sinkhorn(*problem, epsilon=[epsilon], **options, check=False)).converged:
            result, solved = sinkhorn(*problem, epsilon=epsilon, **options, check=False), solved + 1
            assert result.converged, seed
            assert result.iterations <= 2 * plain.iterations + 30, seed
    assert solved > 200


@pytest.mark.parametrize(
    ("method", "scale", "seed", "dtype"),
    [
        (sinkhorn, 1, 3867, torch.float64),
        (sinkhorn, 1, 772, torch.float32),
        (sinkhorn, 1, 1168, torch.float32),
        (sinkhorn, 1, 66, torch.float32),
        (dual_ascent, 30, 189, torch.float64),
    ],
)
def test_it_needs_no_more_iterations_than_plain_ones(solver, method, scale, seed, dtype):
    (cost, a, b), epsilon, options = _hard_problem(seed)
    options = options if method is sinkhorn else {"tolerance": options["tolerance"]}
    # The second problem is solved at once, and must keep its result.
    problem = [part.to(solver) for part in (torch.stack([cost, torch.zeros_like(cost)]).to(dtype), a, b)]
    plain = method(*problem, epsilon=[scale * epsilon], **options)
    options["max_iterations"] = plain.iterations[0].item()
    result = method(*problem, epsilon=scale * epsilon, **options, check=False)
    assert result.converged.all()
    assert torch.equal(result.iterations, plain.iterations)
    torch.testing.assert_close(result.plan(), plain.plan(), atol=1e-6, rtol=0)


def _quicker_plainly(device):
    """Points that momentum leaves short after the five iterations that plain ones need; and easy ones."""
    torch.manual_seed(57)
    points = [torch.stack([side, 0 * side]).to(device) for side in apart(5, 7)]
    return points, {"tolerance": 0.01, "max_iterations": 5, "check": False}


@pytest.mark.parametrize("may_wait", [True, False])
def test_points_are_retried_even_where_no_error_can_be_read(implicit_solver, monkeypatch, may_wait):
    points, options = _quicker_plainly(implicit_solver)
    monkeypatch.setattr(_retry, "may_wait", lambda *_: may_wait)
    result, plain = (sinkhorn_implicit(*points, epsilon=epsilon, **options) for epsilon in (0.1, [0.1]))
    assert result.converged.all()
    torch.testing.assert_close(result.plan(), plain.plan(), atol=1e-5, rtol=0)


@pytest.mark.cuda
def test_a_captured_solve_of_many_points_is_retried():
    points, options = _quicker_plainly("cuda")
    points = [side.repeat(1, 400, 1) for side in points]
    plain, graph = sinkhorn_implicit(*points, epsilon=[0.1], **options), torch.cuda.CUDAGraph()
    sinkhorn_implicit(*points, epsilon=0.1, **options)
    with torch.cuda.graph(graph):
        result = sinkhorn_implicit(*points, epsilon=0.1, **options)
    graph.replay()
    assert result.converged.all()
    torch.testing.assert_close((result.f, result.g), (plain.f, plain.g), atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", [697, 1261])
def test_a_push_that_overshoots_is_taken_back(solver, seed):
    (cost, *given), epsilon, options = _hard_problem(seed)
    result = sinkhorn(*(part.to(solver) for part in (cost.float(), *given)), epsilon=epsilon, **options)
    assert result.iterations < 60


@pytest.mark.parametrize("iterations", [33, 50, 70])
def test_a_solve_that_is_cut_short_ends_at_the_callers_epsilon(solver, iterations):
    cost = point_costs(*apart(12, 12, solver))
    result = sinkhorn(cost, epsilon=1e-5, tolerance=1e-9, max_iterations=iterations, check=False)
    plan = ((result.f[:, None] + result.g - cost) / 1e-5).exp() / 144
    assert result.marginal_error.item() == pytest.approx(marginal_error(plan).item(), rel=1e-3, abs=1e-9)


def test_dual_ascent_converges_on_a_plan_that_is_nearly_a_matching(device):
    q, k = torch.randn(2, 600, 64, device=device)
    result = dual_ascent(point_costs(q, k).float(), epsilon=0.1)
    assert marginal_error(result.plan()) <= 1.01e-3
    assert result.iterations < 400


@pytest.mark.parametrize("relax", [None, 0.5])
def test_the_divergences_own_terms_need_few_iterations(implicit_solver, relax):
    x, a = torch.rand(30, 2, device=implicit_solver), weights(30, device=implicit_solver)
    y = x + 0.003 * torch.randn_like(x)
    ours = sinkhorn_divergence(x, y, a, a, epsilon=0.02, relax=relax, tolerance=5e-3, max_iterations=8)
    terms = [oracle.entropic(point_costs(*pair), a, a, 0.02, relax)[1] for pair in ((x, y), (x, x), (y, y))]
    assert array(ours) == pytest.approx(terms[0] - (terms[1] + terms[2]) / 2, abs=4e-6)
