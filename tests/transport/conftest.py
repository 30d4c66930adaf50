"""Fixtures that run one test through every solver, whatever size would normally choose it."""

import zlib

import pytest

from tests import shim
from unmat.transport import (
    _coupling,
    _cuda,
    _cuda_passes,
    _cuda_planes,
    _cuda_plans,
    _cuda_route,
    _ops,
    _points,
    _route,
    _tiles,
    cpu,
)


def _params(*names):
    return [pytest.param(name, marks=pytest.mark.cuda if name.startswith("cuda") else ()) for name in names]


def _select(request, monkeypatch):
    _cuda.planned.cache_clear()
    request.addfinalizer(_cuda.planned.cache_clear)
    return force(monkeypatch, request.param, backwards=bool(zlib.crc32(request.node.name.encode()) & 1))


def take_cpu_calls(monkeypatch):
    shim.take_cpu_calls(monkeypatch)
    for module in (_ops, _route, _tiles, _coupling):
        monkeypatch.setattr(module, "choose_implementation", shim.kernels_unless_asked)


def force(monkeypatch, solver, backwards):
    """Send every call to the named solver, and return the device for its tensors."""
    place, *methods = solver.split("-")
    if place == "reference":
        monkeypatch.setenv("UNMAT_BACKEND", "reference")
    elif place == "shim":
        shim.install(monkeypatch, backwards)
        take_cpu_calls(monkeypatch)
        monkeypatch.setattr(_cuda_plans, "block_threads", _few_threads)
        monkeypatch.setattr(_cuda_route, "_THREADS", 64)
        monkeypatch.setattr(_cuda_planes, "_THREADS", 64)
    if methods:
        monkeypatch.setattr(_cuda_plans, "plan_in_registers", lambda *_: None)
    if "team" in methods:
        monkeypatch.setattr(_cuda_plans, "_team", lambda batch, costs, limits: max(1, min(3, 6 // batch)))
        monkeypatch.setattr(_cuda_route, "_THREADS", 32)
    if "passes" in methods:
        monkeypatch.setattr(_cuda_plans, "_sweep_groups", lambda *_: None)
    if "tiles" in methods:
        monkeypatch.setattr(cpu, "MAX_KERNEL_ELEMENTS", 0)
        monkeypatch.setattr(_tiles, "CPU_TILE_ELEMENTS", 200)
    if "flash" in methods:
        monkeypatch.setattr(_cuda_passes.HopperPass, "takes", lambda *_: False)
    if "hopper" in methods:
        monkeypatch.setattr(shim, "LIMITS", shim.LIMITS._replace(shared_bytes=227 * 1024))
    if {"tiles", "flash", "hopper"} & {*methods}:
        monkeypatch.setattr(_points, "MAX_WHOLE_COSTS", 0)
    if place == "shim" and {"flash", "hopper"} & {*methods}:
        shim.require_interpreter()
    return "cuda" if place == "cuda" else "cpu"


def _few_threads(batch, n, m, team, groups, limits):
    """The shim's time grows with the threads, and two warps reach all the code."""
    return max(64, groups[1] if groups else 0)


ON_TENSOR_CORES = ("shim-flash", "shim-hopper", "cuda-flash", "cuda-hopper")
KERNELS = [
    f"{place}{method}" for place in ("shim", "cuda") for method in ("", "-solo", "-team", "-passes-team")
]


@pytest.fixture(params=_params("reference", "cpu", "cpu-tiles", *KERNELS))
def solver(request, monkeypatch):
    """The device for a test's tensors, with one solver of stored costs forced."""
    return _select(request, monkeypatch)


@pytest.fixture(params=_params("reference", "cpu", "cpu-tiles", "shim", "cuda", *ON_TENSOR_CORES))
def implicit_solver(request, monkeypatch):
    """The same for the solvers of implicit costs."""
    return _select(request, monkeypatch)


@pytest.fixture(params=_params("shim", "shim-solo", "shim-team", "cuda", "cuda-solo", "cuda-team"))
def kernel_solver(request, monkeypatch):
    """The same for the CUDA kernels alone."""
    return _select(request, monkeypatch)


@pytest.fixture(params=_params(*ON_TENSOR_CORES))
def flash_solver(request, monkeypatch):
    """The same for the Tensor Core kernels alone."""
    return _select(request, monkeypatch)


@pytest.fixture(params=_params("cpu", "cpu-tiles", "cuda", "cuda-hopper"))
def quick_solver(request, monkeypatch):
    """The same without the shim, for tests that solve hundreds of times."""
    return _select(request, monkeypatch)


@pytest.fixture(params=_params("cpu", "shim", "shim-team", "cuda", "cuda-team"))
def router(request, monkeypatch):
    """The same for ``route``."""
    return _select(request, monkeypatch)
