"""``unmat doctor``."""

import importlib.metadata
import os
import platform
import shutil
from collections.abc import Callable

import torch

from .. import __version__
from .._runtime import choose_implementation, gpu, nvrtc
from ..assignment import solve
from ..attention import PQIndex, sparse_attention
from ..lattice import matmul, quantize
from ..sketch import SRHTSketch
from ..sparse import SparseAccumulator
from ..transport import sinkhorn

_DESCRIPTIONS = {
    "cuda": "CUDA kernels",
    "cpu": "Numba and PyTorch",
    "reference": "the PyTorch reference (slow)",
}


def _try_assignment(device: torch.device) -> bool:
    return solve(torch.tensor([[2.0, 1.0], [1.0, 3.0]], device=device)).columns.tolist() == [1, 0]


def _try_transport(device: torch.device) -> bool:
    plan = sinkhorn(torch.tensor([[2.0, 1.0], [1.0, 3.0]], device=device), epsilon=0.01).plan()
    return plan.round(decimals=3).tolist() == [[0, 0.5], [0.5, 0]]


def _try_sparse(device: torch.device) -> bool:
    counts = SparseAccumulator((4,), device=device)
    counts.add(torch.tensor([3, 1, 3], device=device), torch.ones(3, device=device))
    return counts.to_coo().to_dense().tolist() == [0, 1, 0, 2]


def _try_attention(device: torch.device) -> bool:
    keys = torch.eye(16, device=device)[None, None]
    selection = PQIndex.build(keys).select(keys[:, :, 5], top_k=1, sink=0, window=0)
    return torch.equal(sparse_attention(keys[:, :, 5], keys, keys, selection), keys[:, :, 5])


def _try_sketch(device: torch.device) -> bool:
    sketch, x = SRHTSketch(8, 8, device=device), torch.arange(8.0, device=device)
    return torch.allclose(sketch.transpose(sketch(x)), x, atol=1e-4)


def _try_lattice(device: torch.device) -> bool:
    weight = torch.eye(2, 64, device=device)
    return matmul(weight, quantize(weight)).round().tolist() == [[1, 0], [0, 1]]


_FAMILIES: dict[str, Callable[[torch.device], bool]] = {
    "assignment": _try_assignment,
    "transport": _try_transport,
    "sparse": _try_sparse,
    "attention": _try_attention,
    "sketch": _try_sketch,
    "lattice": _try_lattice,
}


def _describe(family: str, device: torch.device) -> str:
    """Name the code that runs, and the work that this GPU leaves to PyTorch."""
    implementation, in_tiles = choose_implementation(None, device), {}
    if implementation == "cuda" and not gpu.runs_triton(device):
        in_tiles = dict.fromkeys(("assignment", "transport"), "large sets of points")
        if gpu.limits(device).capability < gpu.AMPERE:
            in_tiles["sketch"] = "Gaussian and Rademacher sketches"
    rest = f", and PyTorch in tiles (slower) for {in_tiles[family]}" if family in in_tiles else ""
    return _DESCRIPTIONS[implementation] + rest


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _nvrtc_version() -> str | None:
    try:
        return nvrtc.compiler_version()
    except Exception:  # A missing library raises a different kind in each release of the bindings.
        return None


def run_doctor() -> int:
    """Print the report. Returns 1 if something that this machine needs does not work."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus, triton = [torch.device("cuda", index) for index in range(count)], _version("triton")
    needs_compiler = bool(triton) and any(torch.cuda.get_device_capability(card)[0] >= 8 for card in gpus)
    compiler = shutil.which(os.environ.get("CC") or "gcc") or shutil.which("clang")
    for_kernels = f"CUDA kernels need it: {nvrtc.install_command()}" if gpus else "CUDA kernels need it"
    parts = [
        ("unmat", __version__, True, ""),
        ("Python", platform.python_version(), True, ""),
        ("PyTorch", torch.__version__, True, ""),
        ("Numba", _version("numba"), True, "CPU tensors need it"),
        ("cuda-bindings", _version("cuda-bindings"), bool(gpus), for_kernels),
        ("NVRTC", _nvrtc_version(), bool(gpus), for_kernels),
        ("Triton", triton, False, "it speeds up large sets of points on a GPU"),
        ("C compiler", compiler, needs_compiler, "Triton needs gcc, clang or $CC at first use"),
        ("Transformers", _version("transformers"), False, "unmat.integrations needs it"),
    ]
    healthy = True
    for name, found, required, use in parts:
        print(f"{name:15}{found or f'missing ({use})'}")
        healthy &= bool(found) or not required
    print(f"{'Kernel cache':15}{nvrtc.cache_folder()}")
    for card in gpus:
        major, minor = torch.cuda.get_device_capability(card)
        print(f"{card!s:15}{torch.cuda.get_device_name(card)}, sm_{major}{minor}")
    if not gpus:
        print(f"{'GPU':15}none" + ("" if torch.version.cuda else " (this PyTorch is built without CUDA)"))

    print()
    for family, works in _FAMILIES.items():
        for device in (torch.device("cpu"), *gpus):
            try:
                outcome = _describe(family, device)
                if not works(device):
                    raise RuntimeError("a small problem got a wrong answer")
            except Exception as error:  # Reporting faults, of any kind, is this command's job.
                outcome, healthy = f"FAILS: {error}", False
            print(f"{family} on {device}: {outcome}")
    return 0 if healthy else 1
