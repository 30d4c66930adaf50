"""Makes real calls as if on another card, and holds each Triton kernel that they launch to its limits.

Nothing runs, so it needs no GPU, and Triton's interpreter must be off. CI checks the calls that need the
most memory; ``python -m tests.triton_launches 100`` checks all of them for one card, in some minutes.
"""

import itertools
import sys
import types

import pytest
import torch
import triton
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime import JITFunction

from unmat._core.costs import PointCosts
from unmat._flow._cuda.screen import Screen
from unmat._runtime import gpu, launch
from unmat.transport import dual_ascent_implicit, sinkhorn_implicit

from .cards import CARDS, TRITON_CARDS
from .shim import take_cpu_calls

TENSOR_MEMORY_COLUMNS = 512
FIXED = {"epsilon": 1.0, "max_iterations": 1, "tolerance": None, "check": False}
METHODS = sinkhorn_implicit, dual_ascent_implicit
DTYPES = {"half": torch.bfloat16, "split": torch.float32, "double": torch.float64}


class Compiler:
    """Takes the place of launches, and checks each kernel at its first."""

    def __init__(self, limits, skips_lighter_passes):
        self.limits, self.kernels = limits, {}
        patch, run = pytest.MonkeyPatch(), JITFunction.run
        take_cpu_calls(patch)
        patch.setattr(gpu, "limits", lambda device: limits)
        patch.setattr(launch.Launch, "queue", lambda *_: None)
        patch.setattr(gpu, "clear_words", lambda *_: None)

        def compile_only(function, *arguments, warmup, **options):
            named = dict(zip(function.arg_names, arguments, strict=False))
            if not (skips_lighter_passes and named.get("values", True) is None):
                self.check(run(function, *arguments, warmup=True, **options))

        patch.setattr(JITFunction, "run", compile_only)
        triton.runtime.driver.set_active(
            types.SimpleNamespace(
                get_current_device=lambda: 0,
                get_current_stream=lambda device: 0,
                get_current_target=lambda: GPUTarget("cuda", limits.capability, 32),
            )
        )

    def assemble_a_share(self):
        """The limits show before the machine code, which is slow to make. So each card makes a fifth."""
        place = TRITON_CARDS.index(self.limits.capability)

        def for_a_share(stage):
            return lambda *given: stage(*given) if len(self.kernels) % len(TRITON_CARDS) == place else b""

        CUDABackend.make_cubin = for_a_share(CUDABackend.make_cubin)
        llvm.optimize_module = for_a_share(llvm.optimize_module)

    def check(self, kernel):
        if kernel.hash not in self.kernels:
            self.kernels[kernel.hash], what = kernel.name, (kernel.name, kernel.src.constants)
            assert kernel.metadata.shared <= self.limits.shared_bytes, (kernel.metadata.shared, what)
            assert (kernel.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS, (
                kernel.metadata.tmem_size,
                what,
            )
            uses_tensor_cores = any(
                name in kernel.asm["ptx"] for name in ("mma.sync", "wgmma", "tcgen05.mma")
            )
            assert uses_tensor_cores or "*fp64" in kernel.src.signature.values(), what


def _solve(method, form, depth):
    for lines in (65536, 16384, 4096):  # those of the tuned table
        q = torch.empty(lines, depth, dtype=DTYPES[form], requires_grad=lines == 4096)
        result = method(q, q, **FIXED)
    return q, result


def _read(q, result):
    """These take every form of a pass: with and without values, a field, and its factors."""
    torch.autograd.grad(result.objective + result.cost + result.apply(q).sum(), q)
    result.sample(seed=0)


def check_largest(capability):
    compiler = Compiler(CARDS[capability], skips_lighter_passes=True)
    compiler.assemble_a_share()
    for form, depth in (("split", 128), ("split", 200), ("double", 128), ("half", 128)):
        entropic, quadratic = (_solve(method, form, depth) for method in METHODS)
        if form != "half":
            _read(*entropic)
        if (form, depth) == ("split", 128):
            _read(*quadratic)
    q = torch.empty(4096, 64, requires_grad=True)
    sinkhorn_implicit(q, q, metric="euclidean", **FIXED).objective.backward()
    _screen([(3, 1.0), (20, 0.0), (200, 0.0), (200, 1.0)])
    assert set(compiler.kernels.values()) == {"reduce_lines", "weigh_lines", "draw_columns", "screen_columns"}


def check_all(capability):
    compiler = Compiler(CARDS[capability], skips_lighter_passes=False)
    for form, depth, method in itertools.product(DTYPES, (16, 32, 64, 128, 200), METHODS):
        _read(*_solve(method, form, depth))
    _screen(itertools.product((3, 20, 200), (0.0, 1.0)))
    print(f"{len(compiler.kernels)} kernels fit sm_{capability}.")


def _screen(depths_and_temperatures):
    for depth, temperature in depths_and_temperatures:
        screen = Screen(PointCosts.from_vectors(*torch.rand(2, 1, 600, depth), "sqeuclidean"), 1.0)
        screen.set_prices(torch.zeros(600, dtype=torch.float64))
        screen(torch.arange(600, dtype=torch.int32), False, temperature)


if __name__ == "__main__":
    check_all(int(sys.argv[1]))
