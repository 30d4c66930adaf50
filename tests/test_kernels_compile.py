"""The kernels build for the cards that run them. None of this needs a GPU."""

import hashlib
import importlib.util
import itertools
import os
import re
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from unmat._runtime import nvrtc, registry, source

from .cards import CARDS, TRITON_CARDS
from .shim import require

ROOT = Path(__file__).parents[1]
LOGS = ROOT / "build" / "nvrtc"
KERNELS = registry.kernels()


def _covering(variants):
    """Keep few of a file's variants, among which every macro still takes all its values."""
    left = {None, *(pair for kernel in variants for pair in kernel.defines.items())}
    while left:
        yield (best := max(variants, key=lambda kernel: len(left & kernel.defines.items())))
        left -= {*best.defines.items(), None}


def _cases(variants):
    """Deal those out to the cards that run them, until each generation has one."""
    if os.environ.get("UNMAT_TEST_ALL_VARIANTS"):
        return [(kernel, card) for kernel in variants for card in CARDS if kernel.runs_on(card)]
    on_hopper = [kernel for kernel in variants if kernel.needs_hopper]
    portable = [kernel for kernel in variants if not kernel.needs_hopper]
    cases = [(kernel, 90) for kernel in _covering(on_hopper)] if on_hopper else []
    if chosen := portable and list(_covering(portable)):
        cards = (80, 90, 100, 120, 86) if zlib.crc32(chosen[0].path.encode()) & 1 else (86, 90, 120, 100, 80)
        cases += itertools.islice(zip(itertools.cycle(chosen), itertools.cycle(cards)), max(len(chosen), 3))
        cases += [(chosen[-1], 75)] * chosen[-1].runs_on(75)
    return cases


CASES = [
    case for _, one in itertools.groupby(KERNELS, lambda kernel: kernel.path) for case in _cases(list(one))
]


def test_every_kernel_is_registered_by_the_launcher_beside_it():
    files = [path.relative_to(source.PACKAGE).as_posix() for path in source.PACKAGE.rglob("*.cu")]
    defined = {(file, entry) for file in files for entry, _ in source.ENTRY.findall(source.expanded(file))}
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


@pytest.mark.parametrize("capability", TRITON_CARDS)
def test_the_triton_kernels_of_real_calls_fit_the_card(capability):
    require(importlib.util.find_spec("triton"), "Triton")
    # In this process the kernels may already be bound to the interpreter.
    program = f"from tests.triton_launches import check_largest; check_largest({capability})"
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    variables["TRITON_CACHE_DIR"] = str(
        ROOT / "build" / "triton"
    )  # Most of its kernels have no machine code.
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=variables, check=True)
