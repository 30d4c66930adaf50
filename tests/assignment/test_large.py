"""Sizes that only a GPU solves quickly, with the launch shapes that users get."""

import pytest
import torch

from unmat.assignment import solve, solve_implicit

from .costs import KINDS
from .oracle import assert_optimal, point_costs

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_cost_gets_the_optimum(kind):
    for batch, n, m in ((1, 700, 700), (1, 500, 1100), (3, 900, 100), (1, 40, 5000)):
        cost = torch.stack([KINDS[kind](n, m) for _ in range(batch)])
        assert_optimal(solve(cost.cuda(), check=False), cost)


@pytest.mark.parametrize("shape", [(5000, 9, 8), (300, 130, 130), (20, 1024, 1024), (1, 4096, 4096)])
def test_results_repeat_bit_for_bit(shape):
    cost = torch.rand(shape, device="cuda").half()
    first = solve(cost)
    assert_optimal(first, cost)
    for _ in range(5):
        again = solve(cost)
        assert torch.equal(again.columns, first.columns)
        assert torch.equal(again.col_duals, first.col_duals)


@pytest.mark.parametrize("shape", [(1, 46400, 46400), (400_000, 20, 300)])
def test_more_than_two_to_the_31_costs(shape, require_memory):
    require_memory(12)
    batch, n, m = shape
    cost = torch.empty(shape, dtype=torch.float16, device="cuda").uniform_(1, 2)
    planted = torch.rand(batch, m, device="cuda").argsort()[:, :n]
    cost.scatter_(2, planted[..., None], 0.5)
    # Each row likes the next row's column as much, but taking it would leave the last row a dear one.
    cost[:, :-1].scatter_(2, planted[:, 1:, None], 0.5)
    assert cost.numel() > 2**31
    assert torch.equal(solve(cost).columns, planted)


def _copies(count, kinds):
    return torch.randn(kinds, 8)[torch.randint(kinds, (count,))]


POINTS = {
    "gaussian": lambda: (torch.randn(6000, 64), torch.randn(6000, 64), "sqeuclidean"),
    "tall": lambda: (torch.randn(12000, 100), torch.randn(3000, 100) + 0.2, "cosine"),
    "plane": lambda: (torch.rand(5800, 2) + 1000, torch.rand(6100, 2) + 1000, "sqeuclidean"),
    "products": lambda: (torch.randn(2100, 20) + 3, torch.randn(2100, 20), "dot"),
    "duplicates": lambda: (_copies(2400, 300), _copies(2400, 100), "sqeuclidean"),
}


@pytest.mark.parametrize("kind", POINTS)
def test_implicit_costs_beyond_one_tile(kind):
    q, k, metric = POINTS[kind]()
    result = solve_implicit(q.cuda(), k.cuda(), metric=metric)
    assert_optimal(result, point_costs(q, k, metric), rel=1e-7)
    assert torch.equal(solve_implicit(q.cuda(), k.cuda(), metric=metric).columns, result.columns)


def test_implicit_memory_does_not_grow_with_the_matrix(require_memory):
    require_memory(2)
    q = torch.randn(60_000, 32, device="cuda")
    order = torch.randperm(len(q), device="cuda")
    k = q[order] + 0.05 * torch.randn_like(q)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert torch.equal(solve_implicit(q, k).rows, order)
    assert torch.cuda.max_memory_allocated() - before < 2**29
