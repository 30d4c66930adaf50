"""Runs the package's CUDA kernels on CPU tensors, through the launch code that a GPU would use."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from unmat._runtime import backend, launch, streams, tile_maps

HEADER = Path(__file__).with_name("cuda_on_host.h")
BUILD = Path(__file__).parents[2] / "build" / "shim"
FLAGS = (
    *("-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fcf-protection=none", "-Wno-psabi"),
    *("-fsanitize=alignment,integer-divide-by-zero,shift-exponent", "-fsanitize-undefined-trap-on-error"),
)
KERNEL = re.compile(r"(\w+)\(const __grid_constant__ (\w+) \w+\)")
CLUSTER = re.compile(r"#define CLUSTER (\d+)")
FAILURES = {1: "left threads waiting at a barrier", 2: "wrote past its shared memory"}
LIMITS = launch.Limits(capability=90, multiprocessors=6, shared_bytes=99 * 1024)
HOPPER_SHARED_BYTES = 227 * 1024  # for kernels with tiles or clusters, which run nowhere else


def require(available, what):
    """Skip for a missing tool, except in CI, which must run everything."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require_interpreter():
    """Triton kernels take CPU tensors only in its interpreter, which is off where there is a GPU."""
    require(importlib.util.find_spec("triton"), "Triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton compiles for the GPU in this run")


@functools.cache
def build(source):
    require(
        shutil.which("g++") and (platform.system(), platform.machine()) == ("Linux", "x86_64"),
        "g++ on x86-64 Linux",
    )
    entries = [
        f'extern "C" void enter_{name}(const void* bytes) {{ {name}(*static_cast<const {task}*>(bytes)); }}'
        for name, task in KERNEL.findall(source)
    ]
    source = "\n".join([HEADER.read_text(), source, *entries])
    library = BUILD / f"{hashlib.sha256((source + str(FLAGS)).encode()).hexdigest()[:20]}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            draft = Path(folder) / library.name
            subprocess.run(["g++", *FLAGS, "-o", draft, "-xc++", "-"], input=source.encode(), check=True)
            draft.replace(library)
    return ctypes.CDLL(str(library))


def run(source, name, argument, blocks, threads, shared_bytes, together=False, backwards=False):
    """Launch kernel ``name`` of ``source`` with the bytes of its struct."""
    assert 0 < threads <= 1024
    assert threads % 32 == 0
    assert shared_bytes <= (
        HOPPER_SHARED_BYTES if CLUSTER.search(source) or "struct Tile {" in source else LIMITS.shared_bytes
    )
    assert not together or blocks <= LIMITS.multiprocessors
    cluster = int(found[1]) if (found := CLUSTER.search(source)) else 1
    assert blocks % cluster == 0
    library, together = build(source), blocks if together else cluster
    room = ctypes.create_string_buffer(len(argument) + 128)
    buffer = ctypes.c_void_p(ctypes.addressof(room) + -ctypes.addressof(room) % 64)
    ctypes.memmove(buffer, argument, len(argument))
    failure = library.launch(
        getattr(library, f"enter_{name}"), buffer, blocks, threads, shared_bytes, together, backwards
    )
    if failure:
        raise RuntimeError(f"{name} {FAILURES[failure]}")


class Reply:
    """A launch on the host has finished when it returns, and can write any memory."""

    def expect(self, device):
        self.word = ctypes.c_int64(0)
        return ctypes.addressof(self.word)

    def wait(self):
        return self.word.value

    watch = wait


def install(monkeypatch, backwards):
    """Send launches to the host, and fill fresh memory with junk, as a GPU's may hold."""
    source_of = functools.cache(launch.Kernel.source)

    def launch_on_host(kernel, device, blocks, threads, shared_bytes, fields, cooperative=False, early=False):
        argument = kernel.layout.pack(*fields)
        run(source_of(kernel), kernel.name, argument, blocks, threads, shared_bytes, cooperative, backwards)

    def with_junk(allocate):
        def allocate_junk(*size, **options):
            tensor = allocate(*size, **options)
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                tensor.untyped_storage().fill_(0x7F if backwards else 0xFF)
            return tensor

        return allocate_junk

    monkeypatch.setattr(torch, "empty", with_junk(torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", with_junk(torch.Tensor.new_empty), raising=False)
    monkeypatch.setattr(launch.Kernel, "launch", launch_on_host)
    monkeypatch.setattr(launch.Kernel, "prepare", lambda kernel, device: None)
    monkeypatch.setattr(launch, "clear_words", lambda device, at, count: ctypes.memset(at, 0, 4 * count))
    monkeypatch.setattr(launch, "device_limits", lambda device: LIMITS)
    monkeypatch.setattr(tile_maps, "tile_map", lambda device, *words: struct.pack("4q96x", *words))
    monkeypatch.setattr(streams, "reply", Reply)


def take_cpu_calls(monkeypatch):
    """Give CPU tensors each family's GPU code."""
    monkeypatch.setitem(backend._MODULES, "cpu", backend._MODULES["cuda"])


def kernels_unless_asked(backend, device):
    """Stands in for ``choose_implementation`` where a family itself asks which code will run."""
    return "reference" if backend == "reference" else "cuda"
