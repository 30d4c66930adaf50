import gc
import os

# The workers already fill the cores. Threads that spin between operations would slow each other tenfold.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Inductor would build and run a probe for each vector extension, only to speed up its own loops.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

import filelock
import pytest
import torch

from unmat._runtime import launch

from . import cards, pairwise

cards.emulate_if_asked()

# PyTorch lists its tensor factories once, which must not be while the shim has replaced one.
with torch.device("meta"):
    torch.empty(0)

# Triton reads this when a kernel is defined, so it has to be set before any is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all the modules and tests
    gc.set_threshold(20_000)


def pytest_collection_modifyitems(config, items):
    """Without a GPU its tests are left out, since skipping thousands one by one takes half a minute."""
    spare = pairwise.repeats(items)
    if not torch.cuda.is_available():
        spare.update(item for item in items if item.get_closest_marker("cuda"))
    config.hook.pytest_deselected(items=list(spare))
    items[:] = [item for item in items if item not in spare]


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    monkeypatch.delenv("UNMAT_BACKEND", raising=False)
    torch.manual_seed(0)
    launch.forget_shapes()  # An earlier test may have changed what they were worked out from.


@pytest.fixture(autouse=True)
def _leaving_room():
    """The workers share one GPU."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def gpu_memory_lock(tmp_path_factory):
    """Tests that take many GiB take turns, or several workers would count on the same ones."""
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / "gpu-memory.lock"):
        yield
        torch.cuda.empty_cache()


@pytest.fixture
def require_memory(gpu_memory_lock):
    def require(gibibytes):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < gibibytes << 30:
            pytest.skip(f"needs {gibibytes} GiB free on the GPU")

    return require


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)
