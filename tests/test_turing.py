"""The paths that only a T4 takes, in the shim. ``UNMAT_TEST_AS=75`` gives its limits to every test."""

import os
import types

import pytest
import torch

from unmat._flow._cuda import screen
from unmat._runtime import gpu, launch
from unmat.assignment import _tiles, solve_implicit
from unmat.assignment._cuda import implicit
from unmat.cli import _doctor
from unmat.lattice import quantize, search
from unmat.sketch import GaussianSketch, RademacherSketch, SRHTSketch, hadamard
from unmat.transport import _points, sinkhorn, sinkhorn_implicit

from . import cards, shim
from .assignment.oracle import assert_optimal, point_costs
from .sketch.test_hadamard import by_scipy
from .sketch.test_products import assert_rounded_from
from .transport import oracle


@pytest.fixture
def turing(monkeypatch):
    monkeypatch.setattr(shim, "LIMITS", cards.as_shim(75))
    shim.install(monkeypatch, backwards=False)
    monkeypatch.setattr(launch, "bind_triton", None)


def test_points_are_matched_from_screened_tiles(turing, monkeypatch):
    monkeypatch.setattr(_tiles, "MAX_WHOLE_COSTS", 0)
    monkeypatch.setattr(implicit, "MIN_SCREENED_COSTS", 1)
    q, k = torch.randn(30, 5), torch.randn(1100, 5) + 1
    assert_optimal(solve_implicit(q, k), point_costs(q, k, "sqeuclidean"), rel=1e-7)


def test_a_noisy_screen_draws_columns_by_their_softmax():
    bias, draws = torch.tensor([0.0, 0.5, 1.0, 3.0]), 20_000
    _, columns, _ = screen.screen_in_tiles(torch.zeros(draws, 2), torch.zeros(4, 2), bias, 1, 0.5, seed=0)
    torch.testing.assert_close(columns[:, 0].bincount() / draws, (-bias / 0.5).softmax(0), atol=0.01, rtol=0)


def test_sinkhorn_on_points_works_in_tiles(turing, monkeypatch):
    monkeypatch.setattr(_points, "MAX_WHOLE_COSTS", 0)
    q, k = torch.rand(30, 12), torch.rand(40, 12)
    cost, result = oracle.point_costs(q, k), sinkhorn_implicit(q, k, epsilon=0.2, tolerance=1e-6)
    oracle.assert_solves(result, cost, oracle.entropic(cost, None, None, 0.2), 1e-5)


@pytest.mark.parametrize("shape", [(64, 256), (5, 2050)], ids=["the most for registers", "wide column sums"])
def test_stored_sinkhorn_fits(turing, shape):
    cost = torch.rand(shape)
    result = sinkhorn(cost, epsilon=0.2, tolerance=1e-5)
    oracle.assert_solves(result, cost, oracle.entropic(cost, None, None, 0.2), 1e-4)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(GaussianSketch, torch.bfloat16), (RademacherSketch, torch.float16), (SRHTSketch, torch.float32)],
)
def test_sketches_match_their_matrices(turing, kind, dtype):
    sketch, x = kind(3000, 70, dtype=torch.float64), torch.randn(3, 3000).to(dtype)
    assert_rounded_from(sketch(x), x.double() @ sketch.matrix().T)


def test_a_hadamard_transform_of_doubles_fits(turing):
    x = torch.randn(2, 2**13, dtype=torch.float64)
    assert_rounded_from(hadamard(x), by_scipy(x))


def test_a_search_finds_the_best_rows(turing):
    w, queries = quantize(torch.randn(50, 64), backend="reference"), torch.randn(2, 64)
    assert torch.equal(search(queries, w, 3)[1], (queries @ w.dequantize().T).topk(3).indices)


def test_the_doctor_names_what_runs_in_tiles(turing):
    in_tiles = [
        name for name in _doctor._FAMILIES if "in tiles" in _doctor._describe(name, torch.device("cpu"))
    ]
    assert in_tiles == ["assignment", "transport", "sketch"]


@pytest.mark.skipif(torch.cuda.is_available() or "UNMAT_TEST_AS" in os.environ, reason="the limits are known")
def test_an_older_card_is_refused_by_name(monkeypatch):
    card = types.SimpleNamespace(major=7, minor=0, name="Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    with pytest.raises(ValueError, match=r"7\.5 or later; cuda:0 is Tesla V100"):
        gpu.limits(torch.device("cuda", 0))
