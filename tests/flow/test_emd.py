import math

import numpy as np
import pytest
import torch

from tests.assignment.oracle import point_costs
from unmat._flow import _cpu, smoothing, whole
from unmat._flow._cuda import warm_start
from unmat.assignment import Status
from unmat.transport import emd, emd_implicit

from .oracle import array, assert_exact, least_cost, weights
from .problems import COSTS, WEIGHTS


def solved(device, *parts, **options):
    return emd(*(None if part is None else part.to(device) for part in parts), check=False, **options)


@pytest.mark.parametrize("kind", COSTS)
def test_every_kind_of_cost_gets_the_optimum(solver, kind):
    for make, (n, m) in zip(WEIGHTS.values(), [(9, 9), (12, 8), (7, 33), (10, 11), (8, 6)], strict=True):
        problem = COSTS[kind](n, m), make(n), make(m)
        assert_exact(solved(solver, *problem), *problem)


@pytest.mark.parametrize("kind", COSTS)
def test_so_does_every_kind_of_weights_at_any_shape(quick_solver, kind):
    for make in WEIGHTS.values():
        for n, m in ((1, 1), (1, 50), (70, 2), (60, 60), (45, 110)):
            problem = COSTS[kind](n, m), make(n), make(m)
            assert_exact(solved(quick_solver, *problem), *problem)


def test_the_kernels_of_edge_generation_agree(emulated_edges):
    q, k, a, b = torch.rand(40, 3).square(), torch.rand(22, 3), weights(40), weights(22)
    assert_exact(emd_implicit(q, k, a, b), point_costs(q, k, "sqeuclidean"), a, b)


def test_a_cycle_may_be_as_long_as_the_tree(solver):
    size = 40 if solver == "cpu" and torch.cuda.is_available() else 150
    x, y = torch.rand(2, size, 1).sort(1).values
    cost, a, b = point_costs(x, y, "sqeuclidean"), weights(size, spread=0.1), weights(size, spread=0.1)
    cost[(torch.arange(size)[:, None] - torch.arange(size)).abs() > 3] = math.inf
    assert_exact(solved(solver, cost, a, b), cost, a, b)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cosine", "dot"])
def test_points_give_what_their_costs_give(quick_solver, metric):
    q, k, a, b = torch.randn(90, 12), torch.randn(50, 12) + 1, WEIGHTS["padded"](90), weights(50)
    cost, parts = point_costs(q, k, metric), [part.to(quick_solver) for part in (q, k, a, b)]
    assert_exact(emd_implicit(*parts, metric=metric), cost, a, b)
    most = emd_implicit(*parts, metric=metric, maximize=True)
    assert most.cost.item() == pytest.approx(-least_cost(array(-cost), array(a), array(b)), rel=1e-9)
    assert ((most.f[:, None] + most.g).cpu() >= cost - 1e-9).all()


@pytest.mark.parametrize("kind", WEIGHTS)
def test_copies_of_points_share_out_their_mass(quick_solver, kind):
    for n, m, values in ((150, 90, 3), (40, 70, 6), (30, 30, 1)):
        q, k, a, b = (
            torch.randint(values, (n, 2)),
            torch.randint(values, (m, 2)) + 0.5,
            *map(WEIGHTS[kind], (n, m)),
        )
        parts = (None if part is None else part.to(quick_solver) for part in (q, k, a, b))
        assert_exact(emd_implicit(*parts), point_costs(q, k, "sqeuclidean"), a, b)


@pytest.mark.parametrize(("scale", "mass"), [(1e-290, 1), (1e300, 1), (1, 1e-200), (1e-100, 1e200)])
def test_costs_and_weights_may_have_any_scale(quick_solver, scale, mass):
    cost, a, b = scale * COSTS["apart"](50, 40), mass * weights(50), mass * weights(40)
    assert_exact(solved(quick_solver, cost, a, b), cost, a, b)


@pytest.mark.parametrize("sentinel", [math.inf, 1e9, 1e30])
def test_groups_that_are_kept_apart_may_differ_by_a_rounding(quick_solver, sentinel):
    blocks = [(COSTS["apart"](n, m), weights(n), weights(m)) for n, m in ((30, 41), (50, 23), (20, 20))]
    cost = torch.block_diag(*(block[0] for block in blocks))
    cost, a, b = (
        cost.masked_fill(cost == 0, sentinel),
        *(torch.cat([one[at] for one in blocks]) for at in (1, 2)),
    )
    expected = sum(least_cost(*map(array, block)) for block in blocks)
    result = solved(quick_solver, cost, a, b)
    assert result.cost.item() == pytest.approx(expected, rel=1e-8)
    assert_exact(result, cost, a, b, expected)


@pytest.mark.parametrize("sides", [(0,), (1,), (0, 1)], ids=str)
def test_a_tiny_weight_keeps_its_size_and_its_cost_or_shows_in_the_gap(quick_solver, sides):
    cost, both = torch.ones(30, 20, dtype=torch.float64), [weights(30), weights(20)]
    for side in sides:
        both[side][0] = 0
        both[side] /= both[side].sum()
        both[side][0] = tiny = (1e-25, 1e-28)[side]
        cost.select(side, 0).add_(1 / tiny)
    result = solved(quick_solver, cost, *both)
    assert result.cost.item() == pytest.approx(
        1 + len(sides), abs=1e-9 + result.gap.item() * (len(sides) - 1)
    )
    assert (result.gap < 1e-8) == (result.status == Status.OPTIMAL)


def test_a_triangle_has_only_its_diagonal(quick_solver):
    cost = torch.rand(120, 120).masked_fill(torch.ones(120, 120, dtype=torch.bool).tril(-1), math.inf)
    assert_exact(solved(quick_solver, cost), cost, expected=cost.diag().double().mean().item())


@pytest.mark.parametrize("kind", ["apart", "line", "one grid"])
def test_a_warm_start_leaves_under_two_pivots_a_node(kernels, monkeypatch, kind):
    """On one grid, every row's least cost is 0."""
    monkeypatch.setattr(whole, "PIVOTS_A_NODE", 2)
    grid = torch.cartesian_prod(*[torch.arange(9.0)] * 2)
    cost = point_costs(grid, grid, "sqeuclidean") if kind == "one grid" else COSTS[kind](81, 81)
    problem = cost, weights(81), weights(81)
    assert_exact(solved(kernels, *problem), *problem)
    monkeypatch.setattr(warm_start, "LEAST_NODES", math.inf)
    assert solved(kernels, *problem).status != 0


@pytest.mark.parametrize("sentinels", [(1e3,), (1e6,), (1e6, 1e12), (1e30, 1e300)])
def test_unused_sentinels_stay_out_of_a_warm_start(kernels, sentinels):
    cost, a, b = torch.rand(40, 30).double(), weights(40, spread=0.1), weights(30, spread=0.1)
    for sentinel in sentinels:
        cost[torch.rand(40, 30) < 0.3] = sentinel
    assert_exact(solved(kernels, cost, a, b), cost.masked_fill(cost > 1, math.inf), a, b)


def test_a_poor_start_costs_only_time(quick_solver, monkeypatch):
    monkeypatch.setattr(smoothing, "_MAX_LEVELS", 1)
    cost, a, b = COSTS["line"](300, 200), weights(300, spread=3), weights(200, spread=3)
    assert_exact(solved(quick_solver, cost, a, b), cost, a, b)


@pytest.mark.parametrize("seed", [0, 2])
def test_smoothing_balances_heavy_lines_and_outliers(monkeypatch, seed):
    """A poor start is right too, but a large problem then takes a hundred times the pivots."""
    torch.manual_seed(seed)
    q, k = (torch.randn(3000, 3) * 2).exp().round(), (torch.randn(2000, 3) * 3).round()
    errors, balance = [], _cpu.balance

    def recorded(scaled, rounds, tolerance):
        errors.append((error := balance(scaled, rounds, tolerance)) / tolerance)
        return error

    monkeypatch.setattr(_cpu, "balance", recorded)
    monkeypatch.setattr(whole, "MAX_WHOLE_COSTS", 4)
    assert_exact(emd_implicit(q, k), point_costs(q, k, "sqeuclidean"), None, None)
    assert max(errors[1:4]) <= 1.1


def test_a_tall_problem_may_have_a_few_heavy_rows(quick_solver):
    cost, a, b = COSTS["apart"](6000, 9), torch.ones(6000).double(), torch.ones(9).double() / 9
    a[:2] = 2000
    assert_exact(solved(quick_solver, cost, a / a.sum(), b), cost, a / a.sum(), b)


def test_a_set_against_itself_costs_nothing(quick_solver):
    x, a = torch.randn(80, 3, device=quick_solver), weights(80).to(quick_solver)
    result = emd_implicit(x, x, a, a)
    assert (result.cost.item(), result.status.item()) == (0, Status.OPTIMAL)
    torch.testing.assert_close(result.plan(), a.diag(), rtol=1e-12, atol=0)


def test_a_batch_is_its_problems_and_a_failure_harms_no_other(solver):
    cost, a, b = torch.rand(2, 3, 7, 5), weights(2, 3, 7), weights(3, 5)
    cost[0, 1, 2, 3], cost[1, 0, :4, 1:], a[1, 2, 0] = math.nan, math.inf, -1
    a[0, 2], cost[0, 2, 1] = WEIGHTS["padded"](7), math.nan
    a[1, 0], b[0] = 1 / 7, 1 / 5
    result = solved(solver, cost, a, b)
    assert result.status.tolist() == [[0, 3, 0], [2, 0, 3]]
    assert result.cost.isnan().tolist() == result.gap.isinf().tolist() == (result.status > 0).tolist()
    for i, j in ((0, 0), (0, 2), (1, 1)):
        expected = least_cost(array(cost[i, j][a[i, j] > 0]), array(a[i, j][a[i, j] > 0]), array(b[j]))
        assert result.cost[i, j].item() == pytest.approx(expected, rel=1e-9)
    assert result.sparse_plan().is_coalesced()
    assert torch.equal(result.sparse_plan().to_dense(), result.plan())


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0), (0, 0)])
def test_an_empty_problem_is_optimal(device, shape):
    cost = torch.zeros(shape, device=device, requires_grad=True)
    result = emd(cost)
    assert result.plan().shape == result.sparse_plan().shape == shape
    assert not torch.autograd.grad(result.cost.sum(), cost)[0].any()
    assert result.apply(cost.new_ones(shape[-1], 2), normalize=True).shape == (*shape[:-1], 2)
    assert (result.sample(seed=0) == -1).all()


def test_no_mass_is_optimal(quick_solver):
    result = solved(quick_solver, torch.full((5, 4), math.nan), torch.zeros(5), torch.zeros(4))
    assert (result.cost.item(), result.status.item(), result.plan().count_nonzero().item()) == (0, 0, 0)


HALL = torch.tensor([[1, math.inf, math.inf], [1, math.inf, math.inf], [1, 1, 1]])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((HALL,), "infeasible: the forbidden .* more weight"),
        ((torch.stack([torch.ones(3, 3), HALL]),), r"infeasible in problem \[1\]"),
        ((HALL[:2],), "all the pairs of column 1 are forbidden"),
        ((-HALL,), "NaN or -inf"),
        ((torch.ones(3, 3), torch.ones(3)), "same total mass; got 3 and 1"),
        ((torch.ones(3, 3), torch.tensor([2.0, -1, 0])), "a must hold finite weights"),
        ((torch.ones(3, 3), None, torch.tensor([math.nan, 1, 0])), "b must hold finite weights"),
    ],
)
def test_a_failure_names_its_cause(quick_solver, parts, message):
    with pytest.raises(ValueError, match=message):
        emd(*(None if part is None else part.to(quick_solver) for part in parts))


def test_bad_points_and_sizes_are_named(quick_solver):
    q = torch.ones(4, 2, device=quick_solver)
    with pytest.raises(ValueError, match="k must be finite"):
        emd_implicit(q, q * math.inf)
    with pytest.raises(ValueError, match="at most 16,777,216"):
        emd_implicit(q[:1].expand(2**24 + 1, 2), q)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cosine"])
def test_gradients_reach_points_and_weights(device, metric):
    shapes = (2, 5, 3), (4, 3), (2, 5), (4,)
    parts = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(
        lambda q, k, a, b: (
            emd_implicit(q, k, a.softmax(-1), b.softmax(-1), metric=metric, maximize=True).cost
        ),
        parts,
    )


def test_the_costs_gradient_is_the_plan_and_an_empty_points_is_its_limit(quick_solver):
    cost, a, b = (part.to(quick_solver) for part in (COSTS["apart"](7, 9), WEIGHTS["padded"](7), weights(9)))
    cost[4] = math.nan
    result = emd(cost.requires_grad_(), a.requires_grad_(), b)
    of_cost, of_a = torch.autograd.grad(result.cost, (cost, a))
    assert torch.equal(of_cost, result.plan())
    step = a.new_tensor([-1e-7, 1e-7, 0, 0, 0, 0, 0])
    assert (emd(cost, a + step, b).cost - result.cost).item() == pytest.approx((of_a @ step).item(), rel=1e-5)
    assert of_a[4] == 0


def test_a_derivative_that_it_lacks_raises():
    cost, a = torch.rand(4, 5, requires_grad=True), weights(4).requires_grad_()
    result = emd(cost, a)
    with pytest.raises(RuntimeError, match="no derivative in the weights"):
        result.plan().sum().backward()
    for slope in torch.autograd.grad(result.cost, (cost, a), create_graph=True):
        with pytest.raises(RuntimeError, match="twice"):
            slope.square().sum().backward(retain_graph=True)


@pytest.mark.parametrize("transpose", [False, True])
def test_apply_multiplies_by_the_plan(device, transpose):
    result = solved(device, torch.rand(2, 7, 7), *[WEIGHTS["padded"](7)] * 2)
    plan, v = result.plan().mT if transpose else result.plan(), torch.randn(7, 3, device=device)
    spoilt = v.index_fill(0, torch.tensor(1, device=device), math.nan)
    torch.testing.assert_close(result.apply(spoilt, transpose=transpose), plan.float() @ v)
    means = (plan / plan.sum(2, keepdim=True)).nan_to_num().float() @ v
    torch.testing.assert_close(result.apply(spoilt, transpose=transpose, normalize=True), means)


def test_samples_follow_the_plan(device):
    a, b = WEIGHTS["padded"](3), weights(6)
    result = solved(device, torch.rand(3, 6).expand(4000, 3, 6), a, b)
    drawn = result.sample(seed=5).cpu()
    assert (drawn[:, 1] == -1).all()
    for row in (0, 2):
        shares = np.bincount(drawn[:, row], minlength=6) / 4000
        assert shares == pytest.approx(array(result.plan()[0, row]) / a[row].item(), abs=0.03)
    assert not torch.equal(result.sample(seed=6).cpu(), drawn)


@pytest.mark.cuda
@pytest.mark.parametrize(("n", "m"), [(3000, 2500), (20_000, 700), (9000, 9000)])
def test_large_problems_prove_themselves_and_repeat(n, m):
    q, k = (torch.randint(40, (size, 3), device="cuda").float() for size in (n, m))
    a, b = weights(n).cuda(), weights(m).cuda()
    result, again = (emd_implicit(q, k.square() / 40, a, b) for _ in range(2))
    cost, plan = point_costs(q, k.square() / 40, "sqeuclidean").cuda(), result.plan()
    assert torch.equal(plan, again.plan())
    assert plan.count_nonzero() < n + m
    assert (plan.sum(1) - a).abs().max() + (plan.sum(0) - b).abs().max() < 1e-12
    assert (result.f[:, None] + result.g - cost).max() < 1e-9
    assert (plan * cost).sum().item() == pytest.approx((a @ result.f + b @ result.g).item(), rel=1e-8)
