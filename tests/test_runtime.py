import importlib.util
import struct
import sys

import pytest
import torch

from unmat._runtime import nvrtc
from unmat._runtime.backend import choose_implementation

from . import shim

SOURCE = 'extern "C" __global__ void mark(int* out) { *out = 7; }'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    shim.require(importlib.util.find_spec("cuda"), "cuda-bindings")
    monkeypatch.setenv("UNMAT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_cached_cubin_is_not_compiled_again(cache, monkeypatch):
    first, other = nvrtc.cached_cubin(SOURCE, 90), nvrtc.cached_cubin(SOURCE, 80)
    monkeypatch.setattr(nvrtc, "compile_source", None)
    assert nvrtc.cached_cubin(SOURCE, 90) == first != other
    assert len(list(cache.iterdir())) == 2


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_entry_is_replaced(cache, damage):
    cubin = nvrtc.cached_cubin(SOURCE, 90)
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert nvrtc.cached_cubin(SOURCE, 90) == cubin
    assert entry.read_bytes() == whole


def test_an_unwritable_cache_is_no_error(cache):
    cache.write_text("a file where the folder should be")
    assert nvrtc.cached_cubin(SOURCE, 90).startswith(b"\x7fELF")


def test_a_compile_error_carries_the_log(cache):
    with pytest.raises(RuntimeError, match='"nonsense" is undefined'):
        nvrtc.cached_cubin(SOURCE.replace("7", "nonsense"), 90)


CUDA_12_8 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120]


@pytest.mark.parametrize(
    ("card", "target"), [(89, "sm_89"), (90, "sm_90a"), (103, "sm_100"), (121, "sm_120")]
)
def test_an_older_nvrtc_compiles_for_the_newest_architecture_that_the_card_runs(
    cache, monkeypatch, card, target
):
    monkeypatch.setattr(nvrtc, "_known_capabilities", lambda: CUDA_12_8)
    assert f".target {target}\n".encode() in nvrtc.compile_source(SOURCE, card, output="PTX")[0]


@pytest.mark.parametrize(
    ("card", "build"), [(100, "CUDA 12.8 or later"), (130, "a CUDA release that supports it")]
)
def test_an_nvrtc_with_no_architecture_for_the_card_names_the_pytorch_needed(cache, monkeypatch, card, build):
    monkeypatch.setattr(nvrtc, "_known_capabilities", lambda: CUDA_12_8[:-3])
    with pytest.raises(RuntimeError, match=f"sm_{card}. Install a build of PyTorch for {build}"):
        nvrtc.cached_cubin(SOURCE, card)


def test_missing_bindings_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(RuntimeError, match=r"unmat\[cu12\]"):
        nvrtc.cuda_binding.__wrapped__("driver")


def test_only_a_request_sends_a_cuda_tensor_to_the_reference():
    cuda, other = torch.device("cuda"), torch.device("xpu")
    choices = [choose_implementation(backend, cuda) for backend in (None, "auto", "kernel", "reference")]
    assert choices == ["cuda", "cuda", "cuda", "reference"]
    assert choose_implementation("auto", other) == "reference"
    with pytest.raises(ValueError, match="backend='kernel' needs"):
        choose_implementation("kernel", other)


def _run_on_host(body, backwards=False, shared_bytes=256):
    out = torch.zeros(64, dtype=torch.int32)
    source = f"""struct Out {{ int* at; }};
        void probe(const __grid_constant__ Out out) {{ int* shared = (int*)host::shared_memory(); {body} }}"""
    shim.run(source, "probe", struct.pack("q", out.data_ptr()), 1, 64, shared_bytes, backwards=backwards)
    return out.tolist()


@pytest.mark.parametrize("backwards", [False, True])
def test_the_shim_exposes_a_missing_barrier(backwards):
    body = "shared[threadIdx.x] = threadIdx.x; %s out.at[threadIdx.x] = shared[63 - threadIdx.x];"
    assert _run_on_host(body % "__syncthreads();", backwards) == list(reversed(range(64)))
    assert -1 in _run_on_host(body % "", backwards)


def test_the_shim_reports_overruns_and_deadlocks():
    with pytest.raises(RuntimeError, match="past its shared memory"):
        _run_on_host("shared[threadIdx.x] = 0;", shared_bytes=252)
    with pytest.raises(RuntimeError, match="waiting at a barrier"):
        _run_on_host("if (threadIdx.x == 0) __syncwarp(); else __syncthreads();")
