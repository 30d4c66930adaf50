"""Fixtures that run one test through every implementation, whatever size would normally choose it."""

import zlib

import pytest

from tests import shim
from unmat._runtime import launch
from unmat.attention import _cuda_codebook, _cuda_plans, _training, cpu


def _params(*names):
    return [pytest.param(name, marks=pytest.mark.cuda if name.startswith("cuda") else ()) for name in names]


def _forget_plans():
    _cuda_plans.plan_select.cache_clear()
    _cuda_plans.plan_attend.cache_clear()
    _cuda_codebook._plan.cache_clear()


def _select(request, monkeypatch):
    _forget_plans()
    request.addfinalizer(_forget_plans)
    place, _, method = request.param.partition("-")
    if method == "reference":
        monkeypatch.setenv("UNMAT_BACKEND", "reference")
    if place == "shim":
        shim.install(monkeypatch, backwards=bool(zlib.crc32(request.node.name.encode()) & 1))
        shim.take_cpu_calls(monkeypatch)
        for threads in ("SELECT_THREADS", "SURVEY_THREADS", "ATTEND_THREADS"):
            monkeypatch.setattr(_cuda_plans, threads, 64)
        monkeypatch.setattr(_cuda_plans, "_TABLE_TIME", 64)
        if method != "trains":  # k-means takes long in the shim
            train = _training.train
            monkeypatch.setattr(_training, "train", lambda *arguments: train(*arguments[:-1], cpu.assign))
    if method in ("survey", "spill"):
        monkeypatch.setattr(_cuda_plans, "MOST_BYTES_ALONE", 0)
    if method == "spill":
        limits = launch.device_limits
        monkeypatch.setattr(
            launch, "device_limits", lambda device: limits(device)._replace(shared_bytes=8600)
        )
    return "cuda" if place == "cuda" else "cpu"


@pytest.fixture(params=_params("cpu-reference", "cpu", "shim", "cuda", "cuda-reference"))
def place(request, monkeypatch):
    """The device for a test's tensors, with one implementation chosen."""
    return _select(request, monkeypatch)


@pytest.fixture(
    params=_params(
        "cpu-reference", "cpu", "shim", "shim-survey", "shim-spill", "cuda", "cuda-survey", "cuda-spill"
    )
)
def selector(request, monkeypatch):
    """The same, with each way that the kernels select."""
    return _select(request, monkeypatch)


@pytest.fixture(params=_params("cpu", "shim-survey", "cuda", "cuda-survey"))
def quick_selector(request, monkeypatch):
    """Fewer of them, for tests that compile for many codecs."""
    return _select(request, monkeypatch)


@pytest.fixture(params=_params("cpu-reference", "cpu", "shim-trains", "cuda"))
def trainer(request, monkeypatch):
    """Each implementation of k-means."""
    return _select(request, monkeypatch)
