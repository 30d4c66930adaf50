import math

import pytest
import torch

from tests.cards import require_triton
from unmat._core.costs import PointCosts
from unmat._flow._cuda.screen import Screen
from unmat.assignment import Status, _cpu, _tiles, solve_implicit

from ..shim import require_interpreter
from .oracle import assert_optimal, point_costs

METRICS = ["sqeuclidean", "euclidean", "dot", "cosine"]


def check(q, k, device, metric="sqeuclidean", **options):
    result = solve_implicit(q.to(device), k.to(device), metric=metric, **options)
    assert_optimal(result, point_costs(q, k, metric), rel=1e-7, **options)


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("metric", METRICS)
def test_every_metric_gets_the_float64_optimum(implicit_solver, metric, maximize):
    for n, m, d in ((50, 50, 37), (41, 20, 3)):
        check(torch.randn(n, d), torch.randn(m, d) + 0.5, implicit_solver, metric, maximize=maximize)


def _copies(count):
    return torch.eye(3)[torch.randint(3, (count,))]


def _two_clusters(count):
    return torch.randn(count, 2, dtype=torch.float64) + 1e8 * (torch.arange(count) % 2)[:, None]


def _with_fill(points, fill):
    return points.index_fill(0, torch.randint(len(points), (1,)), fill)


def _every_scale(count):
    return torch.logspace(-36, 30, count, dtype=torch.float64)[:, None] * torch.rand(count, 2)


POINTS = {
    "far-from-origin": lambda n: (torch.randn(n, 8) + 1e5, torch.randn(n, 8) + 1e5),
    "far-apart-clusters": lambda n: (_two_clusters(n), _two_clusters(n)),
    "near-copies": lambda n: (q := torch.randn(n, 8).double(), q.flip(0) + 1e-9 * torch.randn(n, 8)),
    "near-ties": lambda n: tuple(_copies(n).double() + 1e-7 * torch.randn(n, 3) for _ in "qk"),
    "duplicates": lambda n: (_copies(n), _copies(n)),
    "one-point": lambda n: (torch.ones(n, 4), torch.ones(n, 4)),
    "outlier": lambda n: (torch.randn(n - 1, 4), torch.randn(n, 4).index_fill(0, torch.tensor(3), 1e12)),
    "fill-values": lambda n: tuple(_with_fill(torch.rand(n, 3), 1e15) for _ in "qk"),
    "largest-fill-values": lambda n: tuple(_with_fill(torch.rand(n, 3), 3e38) for _ in "qk"),
    "zero-fill-far-out": lambda n: tuple(_with_fill(torch.rand(n, 3).double() + 1e12, 0) for _ in "qk"),
    "every-scale": lambda n: (q := _every_scale(n), q.flip(0) + 1e-35 * torch.rand(n, 2)),
    "tiny": lambda n: tuple(torch.randn(n, 4).double() * 1e-100 for _ in "qk"),
    "huge": lambda n: tuple(torch.randn(n, 4).double() * 1e100 for _ in "qk"),
    "half": lambda n: (torch.randn(n, 4).half() * 300, torch.randn(n, 4).bfloat16() * 300),
    "integers": lambda n: (torch.randint(9, (n, 2)), torch.randint(9, (n, 2), dtype=torch.uint8)),
    "strided": lambda n: (torch.randn(6, n).mT, torch.randn(n, 12)[:, ::2]),
}


@pytest.mark.parametrize("kind", POINTS)
def test_awkward_points_get_the_float64_optimum(implicit_solver, kind):
    check(*POINTS[kind](44), implicit_solver)


@pytest.mark.parametrize("kind", ["far-apart-clusters", "near-ties", "duplicates", "tiny", "huge", "strided"])
def test_lists_from_a_rounded_copy_of_the_costs_miss_no_column(list_solver, kind):
    q, k = POINTS[kind](60)
    check(q, k, list_solver)
    check(q, k[:55], list_solver, "dot", row_mask=(torch.arange(60) % 7 > 0).to(list_solver))


def test_a_far_point_leaves_the_near_ones_their_partners(implicit_solver):
    q, k = (torch.tensor(side, device=implicit_solver)[:, None] for side in ([0, 1, 1e20], [1, 0, 1e20]))
    result = solve_implicit(q, k)
    assert (result.columns.tolist(), result.total.item(), result.gap.item()) == ([1, 0, 2], 0, 0)


def test_rows_with_more_columns_than_screening_slots(implicit_solver):
    check(torch.randn(30, 5), torch.randn(1100, 5) + 1, implicit_solver)


def test_limit_and_tolerance(implicit_solver):
    q, k = torch.rand(40, 2), torch.rand(46, 2)
    check(q, k, implicit_solver, cost_limit=0.01)
    check(q, k, implicit_solver, "dot", maximize=True, cost_limit=0.7)
    check(q, k[:40], implicit_solver, tolerance=0.01)


@pytest.mark.parametrize("metric", METRICS)
def test_masked_vectors_reach_neither_the_result_nor_the_gradient(implicit_solver, metric):
    q, k = torch.randn(3, 12, 4), torch.randn(3, 10, 4)
    cost = torch.stack([point_costs(*pair, metric) for pair in zip(q, k, strict=True)])
    row_mask, col_mask = torch.arange(12) >= torch.tensor([[1], [7], [12]]), torch.rand(3, 10) < 0.8
    col_mask[:, 0] = False
    q[~row_mask], k[~col_mask] = math.nan, math.inf
    q, k = (x.to(implicit_solver).requires_grad_() for x in (q, k))
    masks = {"row_mask": row_mask.to(implicit_solver), "col_mask": col_mask.to(implicit_solver)}
    result = solve_implicit(q, k, metric=metric, **masks)
    assert_optimal(result, cost, rel=1e-7, **masks)
    result.total.sum().backward()
    assert q.grad.isfinite().all()
    assert k.grad.isfinite().all()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_coordinate_spoils_only_its_problem(implicit_solver, metric, value):
    q, k = torch.rand(2, 5, 3, device=implicit_solver), torch.rand(2, 7, 3, device=implicit_solver)
    k[1, 6, 0] = value
    assert solve_implicit(q, k, metric=metric, check=False).status.tolist() == [
        Status.OPTIMAL,
        Status.INVALID,
    ]
    with pytest.raises(ValueError, match=r"must be finite.*problem \[1\]"):
        solve_implicit(q, k, metric=metric)


def test_a_zero_vector_has_cosine_cost_one(implicit_solver):
    q = torch.tensor([[0.0, 0.0], [1e-30, 0.0]], device=implicit_solver)
    result = solve_implicit(q, q.flip(0), metric="cosine")
    assert result.columns.tolist() == [1, 0]
    assert result.total.item() == pytest.approx(1)


@pytest.mark.parametrize(("n", "m", "d"), [(0, 3, 2), (3, 0, 2), (3, 4, 0)])
def test_empty_sets_and_empty_vectors(implicit_solver, n, m, d):
    q, k = (torch.zeros(size, d, device=implicit_solver, requires_grad=True) for size in (n, m))
    result = solve_implicit(q, k)
    assert_optimal(result, torch.zeros(n, m))
    result.total.backward()


def test_a_problem_past_the_cap_on_the_cpu_never_holds_its_matrix(monkeypatch):
    monkeypatch.setattr(_cpu, "MAX_HELD_COSTS", 2000 * 2200 - 1)
    sizes, tile = [], PointCosts.tile
    monkeypatch.setattr(PointCosts, "tile", lambda *args: sizes.append((t := tile(*args)).numel()) or t)
    check(torch.randn(2000, 16), torch.randn(2200, 16), "cpu")
    assert 0 < max(sizes) <= 256 * (2000 + 2200)


def test_batches_broadcast_and_span_several_tiles(device, monkeypatch):
    monkeypatch.setattr(_tiles, "TILE_ELEMENTS", 4 * 6 * 9)
    q, k = torch.randn(2, 1, 6, 3), torch.randn(5, 9, 3)
    cost = torch.stack([torch.stack([point_costs(x[0], y, "sqeuclidean") for y in k]) for x in q])
    assert_optimal(solve_implicit(q.to(device), k.to(device)), cost, rel=1e-7)


@pytest.mark.parametrize("metric", METRICS)
def test_total_has_the_gradient_of_finite_differences(device, metric):
    q, k = (
        torch.randn(2, size, 3, dtype=torch.float64, device=device, requires_grad=True) for size in (5, 4)
    )
    assert torch.autograd.gradcheck(lambda q, k: solve_implicit(q, k, metric=metric).total, (q, k))


def test_a_pair_at_distance_zero_has_no_slope(device):
    q = torch.tensor([[1.0, 2.0], [7.0, 7.0]], device=device, requires_grad=True)
    total = solve_implicit(q, torch.tensor([[4.0, 3.0], [1.0, 2.0]], device=device), metric="euclidean").total
    (slopes,) = torch.autograd.grad(total, q, create_graph=True)
    torch.testing.assert_close(slopes.cpu(), torch.tensor([[0, 0], [0.6, 0.8]]))
    assert torch.autograd.grad(slopes.sum(), q)[0][0].tolist() == [0, 0]


@pytest.mark.parametrize("metric", ["sqeuclidean", "dot"])
@pytest.mark.parametrize("d", [1, 20, 64, 700])
@pytest.mark.parametrize(("coarsely", "turned"), [(False, False), (True, True)])
@pytest.mark.parametrize("in_tiles", [False, True])
def test_screened_values_are_within_their_stated_error(device, metric, d, coarsely, turned, in_tiles):
    if not in_tiles:
        require_interpreter() if device.type == "cpu" else require_triton()
    # All-positive products make truncation errors add up instead of cancelling.
    signs = (torch.arange(1500) % 2 * 2 - 1)[:, None]
    q, k = (torch.rand(130, d) + 1) * signs[:130] + 50, (torch.rand(1500, d) + 1) * signs + 50
    prices = torch.rand(1500, dtype=torch.float64) * d
    points = PointCosts.from_vectors(q[None].to(device), k[None].to(device), metric)
    screen = Screen(points.turned(), -0.25, in_tiles).turned() if turned else Screen(points, -0.25, in_tiles)
    offset, errors = screen.set_prices(prices.to(device))
    offset, error = offset.cpu()[:, None], errors[int(coarsely)].cpu()[:, None]
    values, columns, runner_up = (
        x.cpu() for x in screen(torch.arange(130, dtype=torch.int32, device=device), coarsely)
    )
    exact, unit = -0.25 * point_costs(q, k, metric) + prices - offset, screen.unit.cpu()
    values, runner_up = values.double() * unit, runner_up.double()[:, None] * unit
    assert (
        (values - exact.gather(1, columns.long())).abs() <= (error + values.abs() * 2**-21) / (2 - coarsely)
    ).all()
    dropped = exact.scatter(1, columns.long(), math.inf).amin(1, keepdim=True)
    assert ((dropped - runner_up).abs() <= error + runner_up.abs() * 2**-21).all()
