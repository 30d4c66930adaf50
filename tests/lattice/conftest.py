from tests.places import places
from unmat.lattice import _scoring
from unmat.lattice._cpu import searches as on_cpu
from unmat.lattice._cuda import bound_groups_sm90, cublas, gemm_sm90
from unmat.lattice._cuda import searches as on_gpu


def _exact_product(a, b, result):
    result.copy_(a.float() @ b.float())  # Only cuBLAS gives a float32 product of float16 matrices.


def use_small_pieces(monkeypatch):
    """Make each backend cut a small search's queries and rows as it would a large one's."""
    for module, limits in (
        (_scoring, {"_MERITS_AT_ONCE": 120, "_LEAST_ROWS": 30}),
        (on_cpu, {"_MOST_QUERIES": 8, "_WORK_PER_PART": 64, "WORK_PER_CALL": 2048}),
        (on_gpu, {"_MOST_QUERIES": 7, "_MOST_GROUPS": 4}),
    ):
        for name, value in limits.items():
            monkeypatch.setattr(module, name, value)


def force(monkeypatch, words):
    if "ampere" in words:  # The paths of every GPU but Hopper.
        monkeypatch.setattr(gemm_sm90, "bind", lambda sizes: None)
        monkeypatch.setattr(bound_groups_sm90, "choose", lambda *_: None)
    if "plain" in words:  # The path of every processor that cannot permute bytes.
        monkeypatch.setattr(on_cpu, "_has_byte_lookups", lambda: False)
    if "shim" in words:
        monkeypatch.setattr(cublas, "_exact_product", _exact_product)


place = places(force, "cpu-reference", "cpu", "shim", "cuda", "cuda-reference")
batched = places(force, "cpu-reference", "cpu", "shim", "shim-ampere", "cuda", "cuda-ampere")
fast = places(force, "cpu", "cuda")  # for large inputs
kernels = places(force, "shim", "cuda")
searching = places(force, "cpu-reference", "cpu", "cpu-plain", "shim", "shim-ampere", "cuda", "cuda-ampere")
scanning = places(force, "cpu", "cpu-plain", "cuda", "cuda-ampere")  # for large inputs
