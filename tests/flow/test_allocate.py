import math

import pytest
import torch

from tests.assignment.oracle import point_costs
from unmat.assignment import Allocation, allocate, allocate_implicit

from .oracle import assert_allocated
from .problems import COSTS


def check(device, cost, capacity, per_row=1, row_mask=None):
    on_device = [part.to(device) if torch.is_tensor(part) else part for part in (cost, capacity, row_mask)]
    result = allocate(
        on_device[0], capacity=on_device[1], per_row=per_row, row_mask=on_device[2], check=False
    )
    assert_allocated(result, cost, capacity, per_row, row_mask)


@pytest.mark.parametrize("kind", COSTS)
def test_every_kind_of_cost_gets_the_optimum(solver, kind):
    check(solver, COSTS[kind](30, 6), 5)
    check(solver, COSTS[kind](8, 8), 3, per_row=3)
    check(solver, COSTS[kind](9, 7), torch.randint(1, 7, (7,)), per_row=2, row_mask=torch.rand(9) < 0.8)


@pytest.mark.parametrize("kind", COSTS)
def test_so_does_any_shape_with_any_room(quick_solver, kind):
    for n, m, per_row in ((1, 1, 1), (200, 3, 1), (20, 90, 1), (70, 40, 4), (6, 50, 25), (30, 5, 5)):
        for room in (1, 1.3, 50):
            capacity = (torch.rand(m) * 2 * room * n * per_row / m).ceil().int() * (torch.rand(m) < 0.95)
            check(quick_solver, COSTS[kind](n, m), capacity, per_row, torch.rand(n) < 0.9)
        check(quick_solver, COSTS[kind](n, m), math.ceil(n * per_row / m), per_row)


def test_the_kernels_of_edge_generation_agree(emulated_edges):
    q, k = torch.rand(24, 3).square(), torch.rand(20, 3)
    assert_allocated(allocate_implicit(q, k, capacity=3, per_row=2), point_costs(q, k, "sqeuclidean"), 3, 2)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cosine", "dot"])
@pytest.mark.parametrize("per_row", [1, 2])
def test_points_give_what_their_costs_give(quick_solver, metric, per_row):
    q, k, rows = torch.randn(150, 10), torch.randn(30, 10), torch.rand(150) < 0.9
    cost, q[~rows] = point_costs(q, k, metric), math.nan
    options = {
        "capacity": 5 * per_row,
        "per_row": per_row,
        "metric": metric,
        "row_mask": rows.to(quick_solver),
    }
    for sign in (1, -1):
        result = allocate_implicit(q.to(quick_solver), k.to(quick_solver), maximize=sign < 0, **options)
        assert_allocated(result._replace(total=sign * result.total), sign * cost, 5 * per_row, per_row, rows)


@pytest.mark.parametrize("capacity", [12, 13, 40])
def test_copies_of_a_point_may_go_to_different_columns(quick_solver, capacity):
    q, rows = torch.randint(4, (300, 2)) * (torch.rand(300, 1) < 0.5), torch.arange(300) % 5 > 0
    result = allocate_implicit(
        q.to(quick_solver), q[:20].to(quick_solver), capacity=capacity, row_mask=rows.to(quick_solver)
    )
    assert_allocated(result, point_costs(q, q[:20], "sqeuclidean"), capacity, 1, rows)
    with pytest.raises(ValueError, match="q and k must be finite"):
        allocate_implicit((q / q).to(quick_solver), q[:20].to(quick_solver), capacity=40)


@pytest.mark.parametrize("per_row", [1, 2])
def test_a_batch_is_its_problems_and_a_failure_harms_no_other(solver, per_row):
    cost, capacity = torch.rand(2, 3, 6, 4), torch.full((2, 3, 4), 2 * per_row)
    cost[0, 0, 1, 1], capacity[0, 1], capacity[0, 2, 0] = math.nan, 1, -1
    cost[1, 0, :, 2], capacity[1, 0, 2], cost[1, 1, 3] = math.nan, 0, math.inf
    result = allocate(cost.to(solver), capacity=capacity.to(solver), per_row=per_row, check=False)
    assert result.status.tolist() == [[3, 2, 3], [0, 2, 0]]
    for at in range(3):
        assert_allocated(Allocation(*(part[1, at] for part in result)), cost[1, at], capacity[1, at], per_row)


@pytest.mark.parametrize(("shape", "status"), [((0, 3), 0), ((3, 0), 2), ((0, 0), 0)])
def test_an_empty_side(device, shape, status):
    cost = torch.zeros(shape, device=device, requires_grad=True)
    result = allocate(cost, capacity=2, per_row=2, check=False)
    assert (result.status.item(), result.total.item(), result.columns.shape) == (status, 0, (shape[0], 2))


CROWDED = torch.tensor([[1, math.inf, math.inf]] * 3 + [[1, 1, 1]])


@pytest.mark.parametrize(
    ("cost", "options", "message"),
    [
        (torch.ones(7, 3), {"capacity": 2}, "need 7 places, and capacity has 6"),
        (torch.ones(2, 3), {"capacity": 9, "per_row": 4}, "per_row is 4, but 3 columns"),
        (CROWDED, {"capacity": 4, "per_row": 2}, "row 0 needs 2 columns, and all but 1 are forbidden"),
        (CROWDED, {"capacity": 2}, "too little capacity among the columns"),
        (CROWDED, {"capacity": 2, "maximize": True}, r"NaN or \+inf"),
        (CROWDED, {"capacity": torch.tensor([4, -1, 4])}, "0 or more; got -1"),
        (CROWDED, {"capacity": torch.tensor([4, 4])}, r"capacity must have shape \(3,\)"),
        (CROWDED, {"capacity": -1}, "capacity must be a count"),
        (CROWDED, {"capacity": 4, "per_row": 0}, "per_row must be from 1"),
    ],
)
def test_a_failure_names_its_cause(quick_solver, cost, options, message):
    options = {
        name: value.to(quick_solver) if torch.is_tensor(value) else value for name, value in options.items()
    }
    with pytest.raises(ValueError, match=message):
        allocate(cost.to(quick_solver), **options)


@pytest.mark.parametrize("capacity", [2.5, torch.ones(3), [2, 2, 2]])
def test_a_capacity_of_the_wrong_kind_is_refused(capacity):
    with pytest.raises(TypeError, match="capacity must"):
        allocate(CROWDED, capacity=capacity)


def test_the_total_is_differentiable(device):
    q, k = (
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in ((2, 6, 3), (4, 3))
    )
    options = {"capacity": 3, "per_row": 2, "row_mask": torch.arange(6, device=device) != 2}
    assert torch.autograd.gradcheck(lambda q, k: allocate_implicit(q, k, **options).total, (q, k))
    assert torch.autograd.gradcheck(lambda q, k: allocate(q @ k.T, **options).total, (q, k))
