"""The CPU's paths at the ends of their vectors and tiles, and the prices that their bids leave."""

import pytest
import torch

from unmat.assignment import Status, solve

from .costs import KINDS
from .oracle import assert_optimal

ENDS = (1, 7, 8, 9, 15, 16, 17, 63, 64, 65, 128, 137)


@pytest.mark.parametrize("kind", ["uniform", "points-2d", "zero-one-two", "forbidden"])
@pytest.mark.parametrize("options", [{}, {"cost_limit": 0.5}], ids=["in full", "with a limit"])
def test_every_pair_of_sizes(kind, options):
    for n in ENDS:
        for m in ENDS:
            cost = KINDS[kind](n, m)
            assert_optimal(solve(cost, check=False, **options), cost, **options)


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
@pytest.mark.parametrize("shape", [(3, 37), (37, 9)])
def test_an_invalid_cost_is_found_in_any_place(shape, bad):
    count = shape[0] * shape[1]
    cost = torch.rand(count, count).fill_diagonal_(bad).view(count, *shape)
    assert (solve(cost, check=False).status == Status.INVALID).all()


@pytest.mark.parametrize("sentinel", [1e15, 1e300, torch.inf])
@pytest.mark.parametrize("spare", [0, 3])
def test_a_sentinel_that_is_a_rows_second_best_does_not_become_a_price(sentinel, spare):
    cost = torch.rand(50, 12, 12 + spare, dtype=torch.float64)
    cost[:, :6] = cost[:, :6].masked_fill(torch.rand(50, 6, 12 + spare) < 0.9, sentinel)
    cost.diagonal(0, 1, 2).uniform_()
    result = solve(cost)
    assert_optimal(result, cost, rel=1e-12)
    assert result.col_duals.abs().max() < 1e3


def test_rows_that_outbid_each_other_by_next_to_nothing_are_still_matched():
    cost = torch.tensor([0.5, 0.5, 1.0, 1.0], dtype=torch.float64) + 1e-13 * torch.rand(3, 4).double()
    assert_optimal(solve(cost), cost, rel=1e-15)


@pytest.mark.parametrize("shape", [(2, 3), (5, 5), (9, 7)])
def test_bids_on_the_largest_integers_stay_exact(shape):
    offsets = torch.randint(20, (200, *shape))
    largest = 2**51 // min(shape)
    found = solve(largest - offsets)
    assert (
        found.total == min(shape) * largest - solve(offsets, maximize=True, backend="reference").total
    ).all()
    assert not found.gap.any()
