from tests import shim
from tests.places import places
from unmat.transport import _cpu, _points, _tiles
from unmat.transport._cuda import (
    few_dimensions,
    in_registers,
    logsumexp_sm90,
    one_pass,
    pack_points,
    route_tokens,
    stored,
)


def force(monkeypatch, words):
    place, *methods = words
    if place == "shim":  # Its time grows with the threads, and two warps reach all the code.
        monkeypatch.setattr(stored, "block_threads", lambda wanted: 64)
        monkeypatch.setattr(route_tokens, "_THREADS", 64)
        monkeypatch.setattr(pack_points, "_THREADS", 64)
    if methods:
        monkeypatch.setattr(in_registers, "bind", lambda *_: None)
    if "team" in methods:
        monkeypatch.setattr(stored.Batch, "team", property(lambda batch: max(1, min(3, 6 // batch.shape[0]))))
        monkeypatch.setattr(route_tokens, "_THREADS", 32)
    if "passes" in methods:
        monkeypatch.setattr(one_pass, "bind", lambda batch: None)
    if "tiles" in methods:
        monkeypatch.setattr(_cpu.large, "MAX_SMALL_COSTS", 10)
        monkeypatch.setattr(_tiles, "MAX_KEPT_COSTS", 400)  # some of the rows
        monkeypatch.setattr(_tiles, "CPU_TILE_ELEMENTS", 200)
    if "triton" in methods:
        monkeypatch.setattr(logsumexp_sm90, "takes", lambda *_: False)
    if "hopper" in methods:
        monkeypatch.setattr(shim, "LIMITS", shim.LIMITS._replace(shared_bytes=shim.HOPPER_SHARED_BYTES))
    if "direct" in methods:
        monkeypatch.setattr(few_dimensions, "MAX_DEPTHS", {"sqeuclidean": 8, "euclidean": 8})
    elif methods:
        monkeypatch.setattr(few_dimensions, "MAX_DEPTHS", {})
    if {"tiles", "triton", "hopper", "direct"} & {*methods}:
        monkeypatch.setattr(_points, "MAX_WHOLE_COSTS", 0)
    if place == "shim" and {"triton", "hopper", "direct"} & {*methods}:
        shim.require_interpreter()


ON_TENSOR_CORES = ("shim-triton", "shim-hopper", "cuda-triton", "cuda-hopper")
KERNELS = [f"{place}{way}" for place in ("shim", "cuda") for way in ("", "-solo", "-team", "-passes-team")]
solver = places(force, "reference", "cpu", "cpu-tiles", *KERNELS)
kernel_solver = places(force, "shim", "shim-solo", "shim-team", "cuda", "cuda-solo", "cuda-team")
implicit_solver = places(
    force, "reference", "cpu", "cpu-tiles", "shim", "cuda", "cuda-direct", *ON_TENSOR_CORES
)
direct_solver = places(force, "shim-direct", "cuda-direct")
tensor_core_solver = places(force, *ON_TENSOR_CORES)
quick_solver = places(force, "cpu", "cpu-tiles", "cuda", "cuda-hopper")  # for hundreds of solves
router = places(force, "cpu", "shim", "shim-team", "cuda", "cuda-team")
