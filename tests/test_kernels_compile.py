"""The kernels build for the cards that run them. None of this needs a GPU."""

import hashlib
import importlib.util
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from unmat._runtime import nvrtc, registry, source

from .cards import CARDS
from .shim import require

ROOT = Path(__file__).parents[1]
LOGS = ROOT / "build" / "nvrtc"
KERNELS = registry.kernels()


def _covering(kernels):
    """Keep few variants of each file, among which every macro still takes all its values."""
    for _, variants in itertools.groupby(kernels, lambda kernel: kernel.path):
        variants = list(variants)
        left = {pair for kernel in variants for pair in kernel.defines.items()} or {None}
        while left:
            yield (best := max(variants, key=lambda kernel: len(left & kernel.defines.items())))
            left -= {*best.defines.items(), None}


# The other cards take the same source as each other, so one variant of each file stands for the rest.
PORTABLE = [kernel for kernel in KERNELS if not kernel.needs_hopper]
SAMPLE = {kernel.path: kernel for kernel in reversed(PORTABLE)}.values()
if os.environ.get("UNMAT_TEST_ALL_VARIANTS"):
    CASES = [(kernel, card) for card in CARDS for kernel in (KERNELS if card == 90 else PORTABLE)]
else:
    CASES = [(kernel, card) for card in CARDS for kernel in (_covering(KERNELS) if card == 90 else SAMPLE)]


def test_every_kernel_is_registered_by_the_launcher_beside_it():
    files = {path.relative_to(source.PACKAGE).as_posix(): path for path in source.PACKAGE.rglob("*.cu")}
    defined = {
        (name, entry) for name, path in files.items() for entry, _ in source.ENTRY.findall(path.read_text())
    }
    assert defined == {(kernel.path, kernel.name) for kernel in KERNELS}


def _compiler_log(text, capability):
    """Only a source that compiled leaves a log."""
    file = LOGS / hashlib.sha256(f"{nvrtc.compiler_version()} {capability} {text}".encode()).hexdigest()
    if not (file.exists() and (log := file.read_text())):
        log = nvrtc.compile_source(text, capability, "--ptxas-options=-v")[1]
        LOGS.mkdir(parents=True, exist_ok=True)
        file.write_text(log)
    return log


@pytest.mark.parametrize(("kernel", "capability"), CASES, ids=repr)
def test_cuda_variant_compiles_with_its_arrays_in_registers(kernel, capability):
    require(importlib.util.find_spec("cuda"), "cuda-bindings")
    struct = dict(source.ENTRY.findall(kernel.source()))[kernel.name]
    has_our_size = f"static_assert(sizeof({struct}) - {kernel.layout.size} < alignof({struct}));"
    log = _compiler_log(kernel.source() + has_our_size, capability)
    assert f"entry function '{kernel.name}'" in log
    assert "warning" not in log
    assert "serialized" not in log  # which would undo the overlap of asynchronous products
    # Solvers park a few words of their progress on the stack; a row's list would take 192.
    assert all(int(size) < 192 for size in re.findall(r"(\d+) bytes stack frame", log))


@pytest.mark.parametrize("capability", CARDS)
def test_the_triton_kernels_of_real_calls_fit_the_card(capability):
    require(importlib.util.find_spec("triton"), "Triton")
    # In this process the kernels may already be bound to the interpreter.
    program = f"from tests.triton_launches import check_largest; check_largest({capability})"
    subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "0"}, check=True
    )
