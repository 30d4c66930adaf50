"""Fixtures that run one test through every implementation."""

import zlib

import pytest

from tests import shim
from unmat.sparse import _cuda


def _params(*names):
    return [pytest.param(name, marks=pytest.mark.cuda if name.startswith("cuda") else ()) for name in names]


def _select(request, monkeypatch):
    place, _, method = request.param.partition("-")
    if method == "reference":
        monkeypatch.setenv("UNMAT_BACKEND", "reference")
    if place == "shim":
        shim.install(monkeypatch, backwards=bool(zlib.crc32(request.node.name.encode()) & 1))
        shim.take_cpu_calls(monkeypatch)
        monkeypatch.setattr(_cuda, "_BLOCKS_PER_MULTIPROCESSOR", 1)
    if place == "shim" or method == "team":  # Small batches then take several blocks, and several turns.
        monkeypatch.setattr(_cuda, "_THREADS", 32)
        monkeypatch.setattr(_cuda, "_MAX_THREADS", 64)
        monkeypatch.setattr(_cuda, "_MAX_ALONE", 64)
    return "cuda" if place == "cuda" else "cpu"


@pytest.fixture(params=_params("cpu-reference", "cpu", "shim", "cuda", "cuda-team", "cuda-reference"))
def place(request, monkeypatch):
    """The device for a test's tensors, with one implementation chosen."""
    return _select(request, monkeypatch)


@pytest.fixture(params=_params("cpu", "shim", "cuda", "cuda-team"))
def table_place(request, monkeypatch):
    """The same without the reference."""
    return _select(request, monkeypatch)
