import pytest

from tests.places import places
from unmat._runtime import gpu
from unmat.sketch import GaussianSketch, RademacherSketch, SparseSignSketch, SRHTSketch


def force(monkeypatch, words):
    if "portable" in words:  # the products of every card but Hopper
        monkeypatch.setattr(gpu, "is_hopper", lambda device: False)


place = places(force, "cpu-reference", "cpu", "shim", "cuda", "cuda-reference")
kernels = places(force, "shim", "cuda", "cuda-portable")


@pytest.fixture(params=[GaussianSketch, RademacherSketch, SRHTSketch, SparseSignSketch])
def kind(request):
    return request.param
