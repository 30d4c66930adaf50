"""Both methods on stored costs, through every solver."""

import math

import numpy as np
import pytest
import torch

from unmat.transport import dual_ascent, epsilon_schedule, sinkhorn

from . import oracle
from .oracle import array, assert_solves, marginal_error, weights

SHAPES = [(1, 1), (1, 9), (7, 1), (4, 4), (13, 21), (40, 70), (90, 12)]
METHODS = pytest.mark.parametrize(
    ("method", "epsilon"), [(sinkhorn, 0.1), (dual_ascent, 5.0)], ids=["kl", "l2"]
)
ORACLES = {sinkhorn: oracle.entropic, dual_ascent: oracle.quadratic}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sinkhorn_agrees_with_pot(solver, shape):
    cost = torch.rand(shape, dtype=torch.float64, device=solver)
    a, b = (weights(size, device=solver) for size in shape)
    result = sinkhorn(cost, a, b, epsilon=0.15, tolerance=1e-11)
    expected = oracle.entropic(cost, a, b, 0.15)
    assert_solves(result, cost, expected, 1e-9)
    from_potentials = a[:, None] * b * ((result.f[:, None] + result.g - cost) / 0.15).exp()
    np.testing.assert_allclose(array(from_potentials), expected[0], atol=1e-9)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_dual_ascent_agrees_with_pot(solver, shape):
    cost = torch.rand(shape, dtype=torch.float64, device=solver)
    a, b = (weights(size, device=solver) for size in shape)
    epsilon = float(max(shape))
    result = dual_ascent(cost, a, b, epsilon=epsilon, tolerance=1e-8)
    assert_solves(result, cost, oracle.quadratic(cost, a, b, epsilon), 1e-5)
    torch.testing.assert_close(result.plan(), (result.f[:, None] + result.g - cost).relu() / epsilon)


@pytest.mark.parametrize("relax", [0.05, 1.0, 30.0])
def test_relaxed_marginals_agree_with_pot(solver, relax):
    cost = torch.rand(11, 17, dtype=torch.float64, device=solver)
    a, b = 3 * weights(11, device=solver), weights(17, device=solver) / 2
    result = sinkhorn(cost, a, b, epsilon=0.2, relax=relax, tolerance=1e-11)
    assert_solves(result, cost, oracle.entropic(cost, a, b, 0.2, relax), 1e-7)
    assert result.iterations < 100


@METHODS
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.uint8, torch.int64], ids=str
)
def test_narrow_costs_are_solved_as_stored(solver, method, epsilon, dtype):
    cost = (torch.rand(18, 24, device=solver) * (1 if dtype.is_floating_point else 3)).to(dtype)
    result = method(cost, epsilon=2 * epsilon, tolerance=1e-5)
    assert result.f.dtype == result.plan().dtype == result.objective.dtype == torch.float32
    assert_solves(result, cost, ORACLES[method](cost, None, None, 2 * epsilon), 2e-4)


@METHODS
@pytest.mark.parametrize("layout", ["transposed", "strided", "misaligned", "expanded"])
def test_any_layout_gives_the_same_plan(solver, method, epsilon, layout):
    storage = torch.rand(2, 41, 45, device=solver)
    cost = {
        "transposed": storage[:, :20, :24].mT,
        "strided": storage[:, ::2, ::3],
        "misaligned": storage.flatten()[1 : 1 + 2 * 12 * 16].view(2, 12, 16),
        "expanded": storage[:1, :12, :16].expand(2, 12, 16),
    }[layout]
    before, options = storage.clone(), {"epsilon": epsilon, "tolerance": None, "max_iterations": 6}
    expected = method(cost.double().contiguous(), **options, backend="reference")
    torch.testing.assert_close(method(cost, **options).plan(), expected.plan().float(), atol=1e-7, rtol=1e-4)
    assert torch.equal(storage, before)


@METHODS
@pytest.mark.parametrize("iterations", [1, 4])
def test_the_reported_error_is_the_plans(solver, method, epsilon, iterations):
    cost, a, b = (
        torch.rand(2, 15, 20, device=solver),
        weights(2, 15, device=solver),
        weights(20, device=solver),
    )
    result = method(cost, 7 * a, 7 * b, epsilon=epsilon / 7, tolerance=None, max_iterations=iterations)
    assert result.iterations.tolist() == [iterations] * 2
    measured = marginal_error(result.plan(), 7 * a, 7 * b).float()
    torch.testing.assert_close(result.marginal_error, measured, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("epsilon", [1e-3, 1e-12, 1e-29])
def test_a_tiny_epsilon_gives_the_matching_and_not_zeros(solver, epsilon):
    result = sinkhorn(
        torch.tensor([[1.0, 2.0], [2.0, 1.0]], device=solver), epsilon=epsilon, check=epsilon > 1e-20
    )
    assert result.plan().tolist() == [[0.5, 0], [0, 0.5]]
    assert result.cost.item() == 1


@pytest.mark.parametrize("side", [0, 1])
def test_an_outlier_keeps_its_mass(solver, side):
    cost = torch.rand(20, 24, device=solver)
    cost.select(side, 3).add_(3000)
    shifted = cost.double()
    shifted.select(side, 3).sub_(3000)
    result = sinkhorn(cost, epsilon=0.1, tolerance=1e-4)
    assert np.abs(array(result.plan()) - oracle.entropic(shifted, None, None, 0.1)[0]).sum() < 1e-3


@METHODS
def test_a_zero_weight_removes_its_point_whatever_its_costs(solver, method, epsilon):
    cost, a, b = torch.rand(12, 14, device=solver), weights(12, device=solver), weights(14, device=solver)
    rows, cols = torch.arange(12, device=solver) % 3 > 0, torch.arange(14, device=solver) % 4 > 0
    a, b = a * rows / a[rows].sum(), b * cols / b[cols].sum()
    cost[0], cost[3], cost[:, 4], cost[:, 8] = math.nan, -math.inf, math.nan, -math.inf
    result = method(cost, a, b, epsilon=epsilon, tolerance=1e-5)
    plan, value = ORACLES[method](cost[rows][:, cols], a[rows], b[cols], epsilon)
    assert np.abs(array(result.plan()[rows][:, cols]) - plan).sum() < 2e-4
    assert result.objective.item() == pytest.approx(value, abs=1e-4)
    assert result.cost.item() == pytest.approx((plan * array(cost[rows][:, cols])).sum(), abs=1e-4)
    for nothing in (result.plan()[~rows], result.plan()[:, ~cols], result.f[~rows], result.g[~cols]):
        assert not nothing.any()


@METHODS
def test_forbidden_pairs_get_no_mass(solver, method, epsilon):
    cost = torch.rand(16, 16, device=solver)
    cost[torch.rand(16, 16, device=solver) < 0.3] = math.inf
    result = method(cost, epsilon=2 * epsilon, tolerance=1e-5)
    assert not result.plan()[cost.isinf()].any()
    assert_solves(result, cost, ORACLES[method](cost, None, None, 2 * epsilon), 2e-4)


def test_a_stranded_point_loses_its_mass_when_relaxed(solver):
    cost = torch.rand(6, 7, dtype=torch.float64, device=solver)
    a, b = weights(6, device=solver), weights(7, device=solver)
    plan, value = oracle.entropic(cost[1:, 1:], a[1:], b[1:], 0.3, 2.0)
    cost[0], cost[:, 0] = math.inf, math.inf
    result = sinkhorn(cost, a, b, epsilon=0.3, relax=2.0, tolerance=1e-10)
    np.testing.assert_allclose(array(result.plan()), np.pad(plan, (1, 0)), atol=1e-8)
    lost = 2.0 * (a[0] + b[0]) + 0.3 * (1 - a[1:].sum() * b[1:].sum())
    assert result.objective.item() == pytest.approx(value + lost.item())


FAULTS = {
    "NaN": ((2, 3), math.nan, "holds NaN or -inf"),
    "-inf": ((2, 3), -math.inf, "holds NaN or -inf"),
    "row": ((2,), math.inf, "infeasible in problem \\[1\\] of the batch: all the pairs of row 2"),
    "column": ((slice(None), 3), math.inf, "all the pairs of column 3"),
}


@METHODS
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_problem_is_named_and_leaves_its_neighbours_alone(solver, method, epsilon, fault):
    cost, (place, value, message) = torch.rand(3, 6, 8, device=solver), FAULTS[fault]
    expected = method(cost, epsilon=epsilon).plan()
    cost[1][place] = value
    with pytest.raises(ValueError, match=message):
        method(cost, epsilon=epsilon)
    result = method(cost, epsilon=epsilon, check=False)
    assert result.converged.tolist() == [True, False, True]
    assert result.objective.isnan().tolist() == result.cost.isnan().tolist() == [False, True, False]
    assert torch.equal(result.plan()[::2], expected[::2])
    assert (result.sample(seed=0)[1] == -1).all()


@METHODS
@pytest.mark.parametrize("value", [-0.1, math.nan, math.inf])
@pytest.mark.parametrize("name", ["a", "b"])
def test_a_bad_weight_is_refused(solver, method, epsilon, value, name):
    given = torch.tensor([0.6, 0.5, value], device=solver)
    with pytest.raises(ValueError, match=f"{name} must hold finite weights"):
        method(torch.rand(3, 3, device=solver), **{name: given}, epsilon=epsilon)


@METHODS
def test_a_problem_with_no_mass_is_solved_by_zeros(solver, method, epsilon):
    a = torch.tensor([[0.0, 0.0], [0.5, 0.5]], device=solver)
    result = method(torch.rand(2, 2, 2, device=solver), a, a, epsilon=epsilon)
    assert result.converged.all()
    assert result.objective[0] == result.plan()[0].abs().sum() == 0


@METHODS
def test_each_problem_of_a_batch_stops_by_itself(solver, method, epsilon):
    cost = torch.rand(2, 10, 12, device=solver) * torch.tensor([0.1, 3], device=solver)[:, None, None]
    together = method(cost, epsilon=epsilon)
    assert together.iterations[0] < together.iterations[1]
    for at in range(2):
        torch.testing.assert_close(together.plan()[at], method(cost[at], epsilon=epsilon).plan())


@METHODS
def test_a_warm_start_goes_on_from_where_it_was(solver, method, epsilon):
    cost = torch.rand(14, 11, device=solver)
    first = method(cost, epsilon=epsilon / 2, tolerance=1e-4)
    again = method(cost, epsilon=epsilon / 2, init=first)
    assert again.iterations <= 1 < first.iterations
    assert marginal_error(again.plan()) <= 1e-3


@METHODS
def test_a_schedule_ends_at_the_solution_of_its_last_epsilon(solver, method, epsilon):
    cost = torch.rand(14, 11, device=solver)
    result = method(cost, epsilon=epsilon_schedule(20 * epsilon, epsilon), tolerance=1e-5)
    assert_solves(result, cost, ORACLES[method](cost, None, None, epsilon), 2e-4)
    options = {"epsilon": epsilon_schedule(20 * epsilon, epsilon), "tolerance": None, "max_iterations": 3}
    expected = method(cost.double(), **options, backend="reference")
    torch.testing.assert_close(method(cost, **options).g, expected.g.float(), atol=1e-5, rtol=0)


def test_dual_ascent_needs_no_step_size_at_any_scale(solver):
    cost = torch.rand(12, 12, dtype=torch.float64, device=solver)
    plans = [dual_ascent(cost * scale, epsilon=scale).plan() for scale in (2.0**-40, 1.0, 2.0**40)]
    assert marginal_error(plans[1]) <= 1e-3
    assert (plans[1] == 0).double().mean() > 0.6
    torch.testing.assert_close(plans[0], plans[2])


@pytest.mark.parametrize("m", [30, 100, 500, 700, 2050, 8200, 16500])
def test_rows_of_every_width(kernel_solver, m):
    cost = torch.rand(5, m, device=kernel_solver)
    options = {"epsilon": 0.1, "tolerance": None, "max_iterations": 2}
    expected = sinkhorn(cost, **options, backend="reference")
    result = sinkhorn(cost, **options)
    torch.testing.assert_close((result.f, result.g), (expected.f, expected.g), atol=2e-6, rtol=0)


@pytest.mark.parametrize(
    "shape", [(70, 3, 4), (5, 9, 14), (3, 30, 17), (2, 50, 64), (1, 128, 125), (1, 900, 7)], ids=str
)
@pytest.mark.parametrize("epsilon", [0.1, 2e-4])
def test_small_problems_take_the_references_steps_as_their_scalings_leave_float32(
    kernel_solver, shape, epsilon
):
    batch, n, m = shape
    x, y = torch.rand(batch, n, 1, device=kernel_solver), torch.rand(batch, 1, m, device=kernel_solver)
    cost = (x - y - 0.3).square()
    a, b = weights(batch, n, device=kernel_solver), weights(batch, m, device=kernel_solver)
    b[::2, 0] = 1e-50
    options = {"epsilon": epsilon, "tolerance": None, "max_iterations": 12}
    given = (cost, 5 * a, 5 * b / b.sum(1, True))
    result, expected = sinkhorn(*given, **options), sinkhorn(*given, **options, backend="reference")
    torch.testing.assert_close((result.f, result.g), (expected.f, expected.g), atol=2e-6, rtol=0)
    torch.testing.assert_close(result.marginal_error, expected.marginal_error, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("side", [0, 1, None])
def test_costs_far_larger_than_epsilon_reach_the_tolerance(solver, side):
    offsets = 1 if side is None else torch.rand(30, device=solver).unsqueeze(side)
    cost = torch.rand(30, 30, device=solver) + 1e5 * offsets
    result = sinkhorn(cost, epsilon=epsilon_schedule(1e5, 0.1), tolerance=1e-4)
    assert marginal_error(sinkhorn(cost, epsilon=0.1, tolerance=1e-4).plan()) <= 1.1e-4
    assert marginal_error(result.plan()) <= 1.1e-4


@pytest.mark.parametrize("epsilon", [1e-17, 1e-25])
def test_an_epsilon_below_the_rounding_of_the_potentials_is_not_called_converged(solver, epsilon):
    result = sinkhorn(torch.rand(6, 5, 3, device=solver), epsilon=epsilon, max_iterations=10, check=False)
    assert not result.converged.any()
    assert result.plan().isfinite().all()
