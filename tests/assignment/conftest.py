"""Fixtures that run one test through every solver, whatever size would normally choose it."""

import zlib

import pytest

from tests import shim
from unmat._runtime import launch
from unmat.assignment import _cpu_race, _cuda_implicit, _cuda_plans, _ops, cpu
from unmat.assignment._cuda_plans import Shape

SHAPES = {"paths": Shape(0, 64), "lists": Shape(1, 64), "team": Shape(3, 32)}


def _params(*names):
    return [pytest.param(name, marks=pytest.mark.cuda if name.startswith("cuda") else ()) for name in names]


def _force_shape(monkeypatch, method):
    def plan_for(batch, n, m, dtype, device):
        return _cuda_plans.fit(
            SHAPES[method], batch, min(n, m), max(n, m), dtype, launch.device_limits(device)
        )

    monkeypatch.setattr(_cuda_plans, "plan_for", plan_for)


def _select(request, monkeypatch):
    _ops._prepared.cache_clear()
    request.addfinalizer(_ops._prepared.cache_clear)
    place, _, method = request.param.partition("-")
    if place == "reference":
        monkeypatch.setenv("UNMAT_BACKEND", "reference")
    elif place == "shim":
        shim.install(monkeypatch, backwards=bool(zlib.crc32(request.node.name.encode()) & 1))
        shim.take_cpu_calls(monkeypatch)
        monkeypatch.setattr(_ops, "choose_implementation", shim.kernels_unless_asked)
    if place == "cpu" and method in ("lists", "race"):
        monkeypatch.setattr(cpu, "MAX_PATH_ROWS", 0)
        monkeypatch.setattr(_cpu_race, "PASSES_BEFORE_RACE", 1 if method == "race" else 10**9)
    elif place != "cpu" and method in SHAPES:
        _force_shape(monkeypatch, method)
    if method in ("tiles", "screen"):
        monkeypatch.setattr(_ops, "MAX_WHOLE_COSTS", 0)
        monkeypatch.setattr(cpu, "TILE_ELEMENTS", 1 << 14)
        monkeypatch.setattr(_cuda_implicit, "TILE_ELEMENTS", 1 << 12)
    if method == "screen":
        if place == "shim":
            shim.require_interpreter()
        monkeypatch.setattr(_cuda_implicit, "MIN_SCREENED_COSTS", 1)
    return "cuda" if place == "cuda" else "cpu"


TUNED = (
    "cpu-paths",
    "cpu-lists",
    "cpu-race",
    *(f"{place}-{method}" for place in ("shim", "cuda") for method in SHAPES),
)
IMPLICIT = ("cpu", "cpu-tiles", "shim", "shim-tiles", "shim-screen", "cuda", "cuda-tiles", "cuda-screen")


@pytest.fixture(params=_params("reference", *TUNED))
def solver(request, monkeypatch):
    """The device for a test's tensors, with one solver of stored costs forced."""
    return _select(request, monkeypatch)


@pytest.fixture(params=_params("cpu-lists", "shim-lists", "shim-team", "cuda-lists", "cuda-team"))
def list_solver(request, monkeypatch):
    """The same for the candidate-list solvers alone."""
    return _select(request, monkeypatch)


@pytest.fixture(params=_params("reference", *IMPLICIT))
def implicit_solver(request, monkeypatch):
    """The same for the solvers of implicit costs."""
    return _select(request, monkeypatch)
