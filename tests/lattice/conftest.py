from tests.places import places
from unmat.lattice._cuda import cublas, gemm_sm90


def _exact_product(a, b, result):
    result.copy_(a.float() @ b.float())  # Only cuBLAS gives a float32 product of bfloat16 matrices.


def force(monkeypatch, words):
    if "ampere" in words:  # The paths of every GPU but Hopper.
        monkeypatch.setattr(gemm_sm90, "bind", lambda sizes: None)
    if "shim" in words:
        monkeypatch.setattr(cublas, "_exact_product", _exact_product)


place = places(force, "cpu-reference", "cpu", "shim", "cuda", "cuda-reference")
batched = places(force, "cpu-reference", "cpu", "shim", "shim-ampere", "cuda", "cuda-ampere")
fast = places(force, "cpu", "cuda")  # for large inputs
kernels = places(force, "shim", "cuda")
