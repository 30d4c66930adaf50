"""Fixtures that run one test through every implementation and kind of sketch."""

import zlib

import pytest

from tests import shim
from unmat._core import hadamard
from unmat.sketch import GaussianSketch, RademacherSketch, SparseSignSketch, SRHTSketch, _cuda_plans


def _params(*names):
    return [pytest.param(name, marks=pytest.mark.cuda if name.startswith("cuda") else ()) for name in names]


def _select(request, monkeypatch):
    device, _, method = request.param.partition("-")
    _cuda_plans.plan.cache_clear()
    request.addfinalizer(_cuda_plans.plan.cache_clear)
    if method == "reference":
        monkeypatch.setenv("UNMAT_BACKEND", method)
    if method == "portable":  # the products of every card but Hopper
        monkeypatch.setattr(_cuda_plans, "HOPPER", None)
    if device != "shim":
        return device
    shim.install(monkeypatch, backwards=bool(zlib.crc32(request.node.name.encode()) & 1))
    shim.take_cpu_calls(monkeypatch)
    monkeypatch.setitem(hadamard._IMPLEMENTATIONS, "cpu", hadamard._IMPLEMENTATIONS["cuda"])
    return "cpu"


@pytest.fixture(params=_params("cpu-reference", "cpu", "shim", "cuda", "cuda-reference"))
def place(request, monkeypatch):
    """The device for a test's tensors, with one implementation chosen."""
    return _select(request, monkeypatch)


@pytest.fixture(params=_params("shim", "cuda", "cuda-portable"))
def kernels(request, monkeypatch):
    """The same for the CUDA kernels alone."""
    return _select(request, monkeypatch)


@pytest.fixture(params=[GaussianSketch, RademacherSketch, SRHTSketch, SparseSignSketch])
def kind(request):
    return request.param
