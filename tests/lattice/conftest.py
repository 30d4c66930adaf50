"""Fixtures that run one test through every implementation."""

import zlib

import pytest

from tests import shim
from unmat.lattice import _cuda_plans, _cuda_tiles, _cuda_wide
from unmat.lattice._nested import _cuda as nested_cuda


def _params(*names):
    return [pytest.param(name, marks=pytest.mark.cuda if name.startswith("cuda") else ()) for name in names]


def _select(request, monkeypatch):
    device, _, method = request.param.partition("-")
    for plan in (_cuda_plans.plan, _cuda_wide.plan, nested_cuda.plan):
        plan.cache_clear()
        request.addfinalizer(plan.cache_clear)
    if method == "reference":
        monkeypatch.setenv("UNMAT_BACKEND", method)
    if method == "ampere":  # The paths of every GPU but Hopper.
        monkeypatch.setattr(_cuda_wide, "plan", lambda *sizes: None)
    if device != "shim":
        return device
    shim.install(monkeypatch, backwards=bool(zlib.crc32(request.node.name.encode()) & 1))
    shim.take_cpu_calls(monkeypatch)
    # Only cuBLAS gives a float32 product of bfloat16 matrices.
    monkeypatch.setattr(
        _cuda_tiles, "_exact_product", lambda a, b, result: result.copy_(a.float() @ b.float())
    )
    return "cpu"


@pytest.fixture(params=_params("cpu-reference", "cpu", "shim", "cuda", "cuda-reference"))
def place(request, monkeypatch):
    """The device for a test's tensors, with one implementation chosen."""
    return _select(request, monkeypatch)


@pytest.fixture(params=_params("cpu-reference", "cpu", "shim", "shim-ampere", "cuda", "cuda-ampere"))
def batched(request, monkeypatch):
    """The same for products with many vectors, which take another path on Hopper."""
    return _select(request, monkeypatch)


@pytest.fixture(params=_params("cpu", "cuda"))
def fast(request, monkeypatch):
    """The same for the implementations that can take large inputs."""
    return _select(request, monkeypatch)


@pytest.fixture(params=_params("shim", "cuda"))
def kernels(request, monkeypatch):
    """The same for the CUDA kernels alone."""
    return _select(request, monkeypatch)
