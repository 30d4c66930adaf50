"""Edge generation proves the optimum by itself on the inputs that candidate lists are slow on."""

import math

import pytest
import torch
from scipy.optimize import linear_sum_assignment as scipy_solve

from unmat._core.costs import PointCosts
from unmat._flow._cuda.screen import Screen
from unmat._flow._cuda.sources import _Side
from unmat.assignment import _generation, linear_sum_assignment, solve, solve_implicit
from unmat.assignment._cpu import lists
from unmat.assignment._cuda import large

from ..shim import install, require_interpreter
from .oracle import assert_optimal, point_costs


@pytest.fixture
def passes(monkeypatch):
    """Counts the passes, and fails a test whose answer would come from another solver."""
    made, pick = [], _generation._Generation._pick_columns

    def generate_edges(*arguments):
        result = _generation.generate_edges(*arguments)
        assert result is not None
        return result

    for module in (lists, large):
        monkeypatch.setattr(module, "generate_edges", generate_edges)
    counted = lambda *arguments, exactly: made.append(1) or pick(*arguments, exactly)  # noqa: E731
    monkeypatch.setattr(_generation._Generation, "_pick_columns", counted)
    return made


def _pixels(count, dimensions, tint):
    """On a grid, mostly along one axis, and a fifth of them black or nearly so."""
    brightness = torch.rand(count, 1).sub_(0.2).clamp_(min=0)
    colours = brightness * (tint + 0.1 * torch.randn(count, dimensions))
    return (colours * 255 + 0.3 * torch.randn(count, dimensions)).round() / 255


def _clusters(count):
    return 5 * torch.randn(6, 4)[torch.randint(6, (count,))] + 0.01 * torch.randn(count, 4)


POINTS = {
    "colours": lambda n, m: (_pixels(n, 3, 1.0), _pixels(m, 3, torch.tensor([1, 0.6, 0.3]))),
    "patches": lambda n, m: (_pixels(n, 48, 1.0), _pixels(m, 48, torch.rand(48))),
    "line": lambda n, m: (torch.rand(n, 1).sort(0).values, torch.randn(m, 1).sort(0).values),
    "clusters": lambda n, m: (_clusters(n), _clusters(m)),
}


def _size(request):
    (name,) = (value for key, value in request.node.callspec.params.items() if key.endswith("solver"))
    return {"cpu": 500, "shim": 140, "cuda": 1500}[name.split("-")[0]]


@pytest.mark.parametrize("kind", POINTS)
def test_copies_clusters_and_few_dimensions_take_few_passes(edge_solver, passes, request, kind):
    q, k = POINTS[kind](n := _size(request), n)
    result = solve_implicit(q.to(edge_solver), k.to(edge_solver))
    assert_optimal(result, point_costs(q, k, "sqeuclidean"))
    assert 0 < len(passes) <= 20


@pytest.mark.parametrize(
    ("share", "options"),
    [
        (0.6, {}),
        (1.0, {"cost_limit": 0.05}),
        (1.3, {"cost_limit": 0.05}),
        (1.0, {"tolerance": 1e-3}),
        (1.0, {"metric": "euclidean"}),
        (1.0, {"metric": "dot", "maximize": True}),
    ],
    ids=str,
)
def test_unequal_sizes_and_every_option(edge_solver, passes, request, share, options):
    q, k = POINTS["colours"](int(share * _size(request)), _size(request))
    result = solve_implicit(q.to(edge_solver), k.to(edge_solver), **options)
    others = {name: value for name, value in options.items() if name != "metric"}
    assert_optimal(result, point_costs(q, k, options.get("metric", "sqeuclidean")), **others)
    assert passes


def test_results_repeat_bit_for_bit(edge_solver, passes, request):
    q, k = (side.to(edge_solver) for side in POINTS["colours"](*[_size(request)] * 2))
    first, again = solve_implicit(q, k), solve_implicit(q, k)
    assert passes
    assert torch.equal(first.columns, again.columns)
    assert torch.equal(first.col_duals, again.col_duals)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_large_stored_matrix_on_the_cpu_is_handed_over(passes, dtype):
    cost = point_costs(*POINTS["patches"](1300, 1350), "sqeuclidean").to(dtype)
    assert_optimal(solve(cost), cost)
    assert passes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_stored_batch_hands_over_only_its_hard_problems(stored_edge_solver, passes, request, dtype):
    n, m = (size := _size(request)) // 2 + 9, size // 2
    hard = point_costs(*POINTS["patches"](n, m), "sqeuclidean")
    cost = torch.stack([1 - torch.eye(n, m), hard, hard.flip(1)]).to(dtype)
    masks = {
        "row_mask": torch.arange(n) >= torch.tensor([[0], [0], [20]]),
        "col_mask": torch.rand(3, m) < 0.97,
    }
    cost[2, :20] = math.nan
    masks = {name: mask.to(stored_edge_solver) for name, mask in masks.items()}
    assert_optimal(solve(cost.to(stored_edge_solver), **masks), cost, **masks)
    assert passes


def test_scipys_drop_in_hands_over_too(stored_edge_solver, passes, request):
    cost = point_costs(*POINTS["patches"](*[_size(request) // 2] * 2), "sqeuclidean")
    rows, columns = (side.cpu() for side in linear_sum_assignment(cost.to(stored_edge_solver)))
    assert cost[rows, columns].sum().item() == pytest.approx(cost[scipy_solve(cost)].sum().item(), rel=1e-9)
    assert passes


@pytest.mark.parametrize("feasible", [True, False])
def test_forbidden_pairs_go_back_to_the_lists(stored_edge_solver, feasible):
    cost = point_costs(*POINTS["colours"](60, 60), "sqeuclidean")
    cost[:30, 30 - (not feasible) :] = math.inf
    if feasible:
        assert_optimal(solve(cost.to(stored_edge_solver)), cost)
    else:
        with pytest.raises(ValueError, match="infeasible"):
            solve(cost.to(stored_edge_solver))


def test_the_screens_noise_draws_equal_columns_evenly(device):
    if device.type == "cpu":
        require_interpreter()
    q, k = torch.zeros(1, 128, 2, device=device), torch.zeros(1, 4096, 2, device=device)
    screen = Screen(PointCosts.from_vectors(q, k, "sqeuclidean"), 1.0)
    screen.set_prices((torch.arange(4096, device=device) // 64 % 2).double())
    values, columns, _ = screen(torch.arange(128, dtype=torch.int32, device=device), False, 1.0, 5)
    picks = columns.gather(1, values.topk(16, largest=False).indices).flatten()
    # Half the columns are dearer by one temperature, so they get 1 / (1 + e) of the picks.
    assert (picks // 64 % 2).double().mean().item() == pytest.approx(0.269, abs=0.04)
    assert len(picks.unique()) > 1400  # 2,048 independent draws would give about 1,550


@pytest.mark.parametrize("m", [9, 700])
def test_a_screenings_picks_are_its_least_slots(device, monkeypatch, m):
    if device.type == "cpu":
        require_interpreter()
        install(monkeypatch, backwards=False)
    points = PointCosts.from_vectors(*(torch.randn(1, size, 3, device=device) for size in (11, m)), "dot")
    side = _Side(points, 1.0, screen := Screen(points, 1.0))
    screen.set_prices(torch.zeros(m, dtype=torch.float64, device=device))
    (picks, rest), (values, columns, runner_up) = side._screened(screen, side.rows), screen(side.rows)
    values, slots = values.sort(stable=True)
    assert torch.equal(picks, columns.gather(1, slots[:, :16]).clamp(max=m - 1))
    assert torch.equal(rest, values[:, 16].minimum(runner_up).double() * screen.unit)
