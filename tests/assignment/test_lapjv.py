"""``lapjv`` gives what the lap package gives."""

import math

import numpy as np
import pytest
import torch

from benchmarks.detection import tracks
from unmat.assignment import Status, _cpu, lapjv, solve

lap = pytest.importorskip("lap")


@pytest.fixture(params=["paths", "lists", "reference"])
def backend(request, monkeypatch):
    if request.param == "lists":
        monkeypatch.setattr(_cpu, "MAX_PATH_ROWS", 0)
    return "reference" if request.param == "reference" else None


@pytest.mark.parametrize("limit", [math.inf, 0.3, -0.1, -5.0])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_it_gives_laps_result(backend, dtype, limit):
    random = np.random.default_rng(0)
    for shape in ((1, 1), (5, 5), (3, 9), (40, 17), (0, 0), (0, 4), (4, 0)):
        cost = (random.random(shape[::-1]) - 0.2).astype(dtype).T
        total, *lines = lapjv(cost, True, limit, backend=backend)
        expected, *expected_lines = lap.lapjv(cost, True, limit)
        assert type(total) is float
        assert total == pytest.approx(expected, abs=1e-12)
        for ours, theirs in zip(lines, expected_lines, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


def test_ties_and_integers_get_laps_total(backend):
    random = np.random.default_rng(0)
    for size in range(1, 25):
        cost = random.integers(4, size=(size, size))
        x, y = lapjv(cost, return_cost=False, backend=backend)
        assert y[x].tolist() == list(range(size))
        assert cost[range(size), x].sum() == lap.lapjv(cost)[0]


@pytest.mark.parametrize("limit", [math.inf, 0.8])
def test_a_crowds_tracks_need_no_candidate_lists(monkeypatch, limit):
    monkeypatch.setattr(_cpu, "MAX_PATH_ROWS", 0)
    monkeypatch.setattr(_cpu.race, "ListSolver", None)
    cost = tracks(300, np.random.default_rng(0))
    assert lapjv(cost, True, limit)[0] == pytest.approx(lap.lapjv(cost, True, limit)[0])


def test_a_pair_at_the_limit_is_matched():
    assert (
        lapjv(np.ones((1, 1)), cost_limit=1)[1].tolist()
        == lap.lapjv(np.ones((1, 1)), cost_limit=1)[1].tolist()
    )


def test_an_infeasible_matrix_costs_infinity_and_is_still_matched(backend):
    cost = np.array([[math.inf, math.inf, math.inf], [1e308, 2, 1], [math.inf, -1e308, 3]])
    total, x, _ = lapjv(cost, backend=backend)
    assert total == lap.lapjv(cost.clip(-9))[0] == math.inf
    assert x.tolist() == [0, 2, 1]
    assert lapjv(cost, cost_limit=9.0, backend=backend)[1].tolist() == [-1, 2, 1]


@pytest.mark.parametrize(
    ("cost", "options", "message"),
    [
        (np.ones(3), {}, "2-dimensional array expected"),
        (np.ones((2, 3)), {}, "pass extend_cost=True"),
        (np.ones((2, 2)), {"cost_limit": math.nan}, "cost_limit must be"),
        (np.array([[1, math.nan], [1, 2]]), {"cost_limit": 1}, "NaN"),
        (np.array([[1, -math.inf], [1, 2]]), {}, "-inf"),
    ],
)
def test_bad_input_is_named(backend, cost, options, message):
    with pytest.raises(ValueError, match=message):
        lapjv(cost, **options, backend=backend)


@pytest.mark.parametrize("extra", [0, 1e9, math.inf])
def test_a_square_with_one_dear_column(extra):
    cost = np.random.default_rng(0).random((40, 40))
    expected, cost[:, 7] = lap.lapjv(cost)[1], cost[:, 7] + extra
    result = solve(torch.from_numpy(cost), check=False)
    if extra == math.inf:
        assert result.status == Status.INFEASIBLE
    else:
        assert result.columns.tolist() == expected.tolist()
        assert result.col_duals.max() == 0
