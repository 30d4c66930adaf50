import itertools
import math
import random
import sys

import pytest
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

from unmat.assignment import Status, solve

from .costs import KINDS
from .oracle import assert_optimal


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_cost_gets_the_optimum(solver, kind):
    for n, m in ((1, 1), (7, 7), (45, 45), (30, 70), (80, 67)):
        cost = KINDS[kind](n, m).to(solver)
        assert_optimal(solve(cost, check=False), cost)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_longer_than_their_lists_get_the_optimum(list_solver, kind):
    for n, m in ((140, 140), (129, 130), (70, 150)):
        cost = KINDS[kind](n, m).to(list_solver)
        assert_optimal(solve(cost, check=False), cost)


@pytest.mark.parametrize("kind", ["points-2d", "zero-one-two", "sentinels", "mostly-forbidden"])
def test_sides_at_the_ends_of_a_warps_lanes_get_the_optimum(jv_solver, kind):
    for n, m in ((32, 32), (33, 33), (64, 64), (64, 65), (128, 128), (128, 3)):
        cost = KINDS[kind](n, m).to(jv_solver)
        assert_optimal(solve(cost, check=False), cost)


@pytest.mark.parametrize("cost_limit", [None, 0.5])
@pytest.mark.parametrize("value", [1e30, torch.inf])
def test_a_column_that_no_row_wants_is_priced_or_refused(solver, value, cost_limit):
    cost = torch.rand(20, 20).index_fill_(1, torch.tensor([4, 11]), value).to(solver)
    assert_optimal(solve(cost, check=False, cost_limit=cost_limit), cost, cost_limit=cost_limit)


@pytest.mark.parametrize("seed", range(4))
def test_random_options_agree_with_scipy(solver, seed):
    torch.manual_seed(seed)
    choose = random.Random(seed)
    for _ in range(6):
        n, m = choose.randint(1, 48), choose.randint(1, 48)
        kind = choose.choice(
            ["uniform", "signed", "points-2d", "zero-one-two", "half-ties", "mostly-forbidden"]
        )
        cost = torch.stack([KINDS[kind](n, m) for _ in range(2)]).to(solver)
        options = {"maximize": choose.random() < 0.4}
        if choose.random() < 0.4:
            options["cost_limit"] = choose.choice([0.05, 0.5, 1.0]) * (-1 if options["maximize"] else 1)
        if choose.random() < 0.5:
            options["row_mask"] = (torch.rand(2, n) < 0.7).to(solver)
        if choose.random() < 0.5:
            options["col_mask"] = (torch.rand(2, m) < 0.7).to(solver)
        cost = -cost if options["maximize"] else cost
        assert_optimal(solve(cost, check=False, **options), cost, **options)


def test_small_problems_agree_with_brute_force(solver):
    cost = torch.randint(-20, 20, (6, 5, 5))
    orders = torch.tensor(list(itertools.permutations(range(5))))
    totals = cost[:, torch.arange(5), orders].sum(-1)
    assert solve(cost.to(solver)).total.tolist() == totals.amin(-1).tolist()
    assert solve(cost.to(solver), maximize=True).total.tolist() == totals.amax(-1).tolist()


@pytest.mark.parametrize(
    "dtype",
    ["bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "bfloat16"],
)
def test_every_dtype_is_solved_on_its_own_values(solver, dtype):
    cost = (torch.rand(2, 20, 25) * 100 * (torch.rand(2, 20, 25) < 0.9)).to(getattr(torch, dtype)).to(solver)
    assert_optimal(solve(cost), cost)


def test_huge_integers_are_exact(solver):
    n = 40
    small = torch.randint(50, (n, n))
    offsets = torch.randint(2**51 // n - 50, (n,))
    result = solve((small + offsets).to(solver))
    assert_optimal(solve(small.to(solver)), small, rel=0)
    assert int(result.total) == int(solve(small.to(solver)).total) + int(offsets.sum())
    assert result.gap == 0


@pytest.mark.parametrize("value", [2**51 // 3 + 1, -(2**63), 2**63 - 1])
def test_integers_too_large_to_solve_exactly_are_refused(solver, value):
    cost = torch.ones(3, 3, dtype=torch.int64)
    cost[1, 2] = value
    with pytest.raises(ValueError, match="cannot be solved exactly"):
        solve(cost.to(solver))


def test_an_unsigned_cost_does_not_wrap_to_a_negative_one(solver):
    with pytest.raises(ValueError, match="cannot be solved exactly"):
        solve(torch.tensor([[1, 2**64 - 1]], dtype=torch.uint64).to(solver))


@pytest.mark.parametrize("shape", [(0, 0), (0, 4), (4, 0), (0, 3, 3), (2, 0, 5), (2, 0, 3, 4)])
def test_an_empty_problem_is_optimal(solver, shape):
    cost = torch.zeros(shape, device=solver, requires_grad=True)
    result = solve(cost)
    assert result.columns.shape == shape[:-1]
    assert result.rows.shape == (*shape[:-2], shape[-1])
    assert_optimal(result, cost)
    result.total.sum().backward()


def test_padding_is_never_read(solver):
    cost = torch.rand(4, 40, 36)
    row_mask = torch.arange(40) < torch.tensor([[40], [9], [0], [33]])
    col_mask = torch.arange(36).flip(0) < torch.tensor([[12], [36], [5], [0]])
    cost[~(row_mask[:, :, None] & col_mask[:, None])] = math.nan
    masks = {"row_mask": row_mask.to(solver), "col_mask": col_mask.to(solver)}
    assert_optimal(solve(cost.to(solver), **masks), cost, **masks)


def _crowded(n, rows, columns):
    """``rows`` rows may use only ``columns`` columns."""
    cost = torch.rand(n, n)
    cost[:rows, columns:] = math.inf
    return cost[torch.randperm(n)][:, torch.randperm(n)]


@pytest.mark.parametrize(("rows", "columns"), [(1, 0), (2, 1), (25, 24), (40, 20), (50, 49), (50, 0)])
def test_infeasible_patterns_end(solver, rows, columns):
    with pytest.raises(ValueError, match="infeasible"):
        solve(_crowded(50, rows, columns).to(solver))


@pytest.mark.parametrize(("value", "maximize"), [(math.nan, False), (-math.inf, False), (math.inf, True)])
@pytest.mark.parametrize("cost_limit", [None, 0.5])
def test_invalid_entries_are_refused(solver, value, maximize, cost_limit):
    one_entry = torch.rand(35, 40)
    one_entry[34, 38] = value
    for cost in (one_entry, torch.full((35, 40), value)):
        with pytest.raises(ValueError, match="cost is invalid"):
            solve(cost.to(solver), maximize=maximize, cost_limit=cost_limit)


def test_a_bad_problem_leaves_its_neighbours_alone(solver):
    cost = torch.rand(4, 30, 30)
    cost[1, 3, 4] = math.nan
    cost[2] = _crowded(30, 20, 19)
    result = solve(cost.to(solver), check=False)
    assert result.status.tolist() == [Status.OPTIMAL, Status.INVALID, Status.INFEASIBLE, Status.OPTIMAL]
    assert (result.columns[1:3] == -1).all()
    assert (result.rows[1:3] == -1).all()
    assert result.total[1:3].tolist() == [0, 0]
    assert result.gap[1:3].tolist() == [math.inf, math.inf]
    alone = solve(cost[[0, 3]].to(solver))
    assert_optimal(alone, cost[[0, 3]])
    assert torch.equal(result.columns[[0, 3]], alone.columns)
    with pytest.raises(ValueError, match=r"invalid in problem \[1\]"):
        solve(cost.to(solver))


VIEWS = {
    "transposed": lambda x: x[:2, :30, :44].mT,
    "tall-halves": lambda x: x[:2, :59, :34].half(),
    "transposed-wide": lambda x: x.double()[1:, 3:, :35].mT,
    "transposed-square": lambda x: x[:2, :30, :30].mT,
    "strided": lambda x: x[::2, 1::2, 1::3],
    "misaligned": lambda x: x.flatten()[1 : 1 + 33 * 35].view(33, 35),
    "expanded-batch": lambda x: x[0, :20, :25].expand(2, 2, 20, 25),
    "expanded-rows": lambda x: x[0, :1, :25].expand(20, 25),
    "expanded-columns": lambda x: x[0, :20, :1].expand(20, 25),
    "batch-innermost": lambda x: x[:, :20, :2].permute(2, 0, 1),
    "negated-lazily": lambda x: torch.complex(x, x)[0, :20, :20].conj().imag,
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_are_solved_and_left_unchanged(solver, view):
    storage = torch.rand(3, 60, 70, device=solver)
    before = storage.clone()
    cost = VIEWS[view](storage)
    assert_optimal(solve(cost), cost.resolve_neg())
    assert torch.equal(storage, before)


@pytest.mark.parametrize("shape", [(70, 70), (5, 90), (90, 5)])
def test_a_constant_matrix_gives_the_identity(solver, shape):
    rows, columns = solve(torch.full(shape, 3.0, device=solver)).pairs()
    assert rows.tolist() == columns.tolist() == list(range(min(shape)))


@pytest.mark.parametrize("kind", ["mostly-forbidden", "forbidden", "points-2d", "zero-one-two"])
def test_cost_limit_gets_the_optimum(solver, kind):
    for n, m in ((12, 12), (60, 60), (75, 50)):
        cost = KINDS[kind](n, m).to(solver)
        for cost_limit in (0.05, 2):
            assert_optimal(solve(cost, cost_limit=cost_limit), cost, cost_limit=cost_limit)


def test_the_largest_limit_matches_as_many_rows_as_can_be(solver):
    cost = KINDS["mostly-forbidden"](60, 60)
    most = maximum_bipartite_matching(csr_array(cost.isfinite().numpy())) >= 0
    assert (solve(cost.to(solver), cost_limit=sys.float_info.max).columns >= 0).sum() == most.sum() < 60


def test_cost_limit_leaves_dear_pairs_unmatched(solver):
    cost = torch.tensor([[1.0, 4.0, 9.0], [2.0, 5.5, math.inf], [5.0, 9.0, 9.0]], device=solver)
    result = solve(cost, cost_limit=4.5)
    assert (result.columns.tolist(), result.total.item()) == ([0, -1, -1], 1.0)
    assert solve(cost, cost_limit=5.25).columns.tolist() == [1, 0, -1]
    assert solve(-cost, maximize=True, cost_limit=-5.25).columns.tolist() == [1, 0, -1]
    assert solve(cost, cost_limit=1).columns.tolist() == [-1, -1, -1]
    assert solve(cost, cost_limit=math.inf).total == solve(cost).total


@pytest.mark.parametrize("shape", [(150, 150), (100, 160)])
@pytest.mark.parametrize("kind", ["points-2d", "clouds-apart", "machol-wien"])
def test_tolerance_bounds_the_proven_gap(list_solver, kind, shape):
    cost = KINDS[kind](*shape).to(list_solver)
    for tolerance in (1e-3, 5.0):
        assert_optimal(solve(cost, tolerance=tolerance), cost, tolerance=tolerance)


def test_a_loose_tolerance_stops_the_auction_early(list_solver):
    result = solve(KINDS["points-64d"](150, 150).to(list_solver), tolerance=10.0)
    assert result.status == Status.WITHIN_TOLERANCE
    assert result.gap > 0


def test_a_zero_optimum_is_not_lost_among_the_prices(list_solver):
    cost = torch.rand(120, 120, dtype=torch.float64) + 1
    cost[torch.rand(120, 120) < 0.06] *= 1e-25
    cost.fill_diagonal_(3e-25)
    assert_optimal(solve(cost.to(list_solver)), cost)


def test_prices_that_would_round_the_optimum_away_cause_a_cold_restart(list_solver):
    # Most rows have one tiny cost, so the first ε is near 1; the others compete at a scale of 1e-25.
    cost = torch.rand(200, 200, dtype=torch.float64) + 1
    cost.fill_diagonal_(1e-25)
    cost[:90, :90] = torch.rand(90, 90, dtype=torch.float64) * 1e-25
    assert_optimal(solve(cost.to(list_solver)), cost)


def test_ties_are_broken_the_same_way_every_time(solver):
    cost = KINDS["copied-both"](60, 64).to(solver)
    first, second = solve(cost), solve(cost)
    assert torch.equal(first.columns, second.columns)
    assert torch.equal(first.col_duals, second.col_duals)
