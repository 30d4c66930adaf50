"""Runs the package's CUDA kernels on CPU tensors, through the launch code that a GPU would use."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shutil
import struct
import subprocess
from pathlib import Path

import filelock
import pytest
import torch

from unmat._runtime import backend, gpu, launch, source, streams, tma

from .. import interpreter

HEADER, SCHEDULER = (Path(__file__).with_name(name) for name in ("cuda_on_host.h", "scheduler.cpp"))
BUILD = Path(__file__).parents[2] / "build" / "shim"
FLAGS = (
    *("-std=c++17", "-O1", "-fPIC", "-fno-strict-aliasing", "-fcf-protection=none", "-Wno-psabi", "-mf16c"),
    *("-fsanitize=alignment,integer-divide-by-zero,shift-exponent", "-fsanitize-undefined-trap-on-error"),
)
# Turns the head of a kernel into its declaration, a way in that takes bytes, and the head again.
_WITH_ENTRY = r'\g<0>; extern "C" void enter_\1(const \2* bytes) { \1(*bytes); } void \g<0>'
FAILURES = {1: "left threads waiting at a barrier", 2: "wrote past its shared memory", 3: "is too large"}
LIMITS = gpu.Limits(capability=90, multiprocessors=6, shared_bytes=99 * 1024)
HOPPER_SHARED_BYTES = 227 * 1024


def require(available, what):
    """Skip for a missing tool, except in CI, which must run everything."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require_interpreter():
    """Triton kernels take CPU tensors only in its interpreter, which is off where there is a GPU."""
    require(importlib.util.find_spec("triton"), "Triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton compiles for the GPU in this run")
    interpreter.speed_up()


def _compile(target, text, *options):
    """Workers that want the same file wait for one of them to build it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{target}.lock"):
        if not target.exists():
            draft, file = target.with_suffix(".draft"), target.with_suffix(".source")
            file.write_text(text)
            subprocess.run(["g++", *FLAGS, *options, file, "-o", draft], check=True)
            draft.replace(target)
    return str(target)


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:20]


@functools.cache
def _scheduler():
    """Return the library, and the folder that has it and the precompiled header."""
    require(
        shutil.which("g++") and (platform.system(), platform.machine()) == ("Linux", "x86_64"),
        "g++ on x86-64 Linux",
    )
    folder = BUILD / _digest(HEADER.read_text() + SCHEDULER.read_text() + str(FLAGS))
    _compile(folder / f"{HEADER.name}.gch", HEADER.read_text(), "-xc++-header")
    options = (
        "-O2",
        "-fno-sanitize=all",
        "-fno-semantic-interposition",
        f"-I{HEADER.parent}",
        "-shared",
        "-xc++",
    )
    library = _compile(folder / "scheduler.so", SCHEDULER.read_text(), *options)
    return ctypes.CDLL(library, ctypes.RTLD_GLOBAL), folder


@functools.cache
def build(text):
    folder, text = _scheduler()[1], f'#include "{HEADER.name}"\n{source.ENTRY.sub(_WITH_ENTRY, text)}'
    # The scheduler has loaded the standard libraries already, and linking them again is slow.
    options = (
        f"-I{folder}",
        f"-I{HEADER.parent}",
        "-fvisibility-inlines-hidden",
        "-nostdlib",
        "-shared",
        "-xc++",
    )
    return ctypes.CDLL(_compile(folder / f"{_digest(text)}.so", text, *options))


def run(text, name, argument, blocks, threads, shared_bytes, together=1, backwards=False):
    """Launch kernel ``name`` of ``text`` with the bytes of its struct, so many blocks ``together``."""
    assert 0 < threads <= 1024
    assert threads % 32 == blocks % together == 0
    room = ctypes.create_string_buffer(len(argument) + 128)
    buffer = ctypes.c_void_p(ctypes.addressof(room) + -ctypes.addressof(room) % 64)
    ctypes.memmove(buffer, argument, len(argument))
    entry = getattr(build(text), f"enter_{name}")
    failure = _scheduler()[0].launch(entry, buffer, blocks, threads, shared_bytes, together, backwards)
    if failure:
        raise RuntimeError(f"{name} {FAILURES[failure]}")


_source_of = functools.cache(launch.Kernel.source)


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

    def launch_on_host(bound, fields):
        kernel, (blocks, threads, shared_bytes, cooperative, _) = bound.kernel, bound.shape
        assert shared_bytes <= (HOPPER_SHARED_BYTES if kernel.needs_hopper else LIMITS.shared_bytes)
        assert not cooperative or blocks <= LIMITS.multiprocessors
        argument = bound.layout.pack(*(bound.fields | fields).values())
        together = blocks if cooperative else int(kernel.defines.get("CLUSTER", 1))
        run(_source_of(kernel), kernel.name, argument, blocks, threads, shared_bytes, together, backwards)

    def with_junk(allocate):
        def allocate_junk(*size, **options):
            tensor = allocate(*size, **options)
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                tensor.untyped_storage().fill_(0x7F if backwards else 0xFF)
            return tensor

        return allocate_junk

    monkeypatch.setattr(torch, "empty", with_junk(torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", with_junk(torch.Tensor.new_empty), raising=False)
    monkeypatch.setattr(launch.Launch, "queue", launch_on_host)
    monkeypatch.setattr(launch.Kernel, "load", lambda kernel, device: None)
    monkeypatch.setattr(gpu, "clear_words", lambda device, at, count: ctypes.memset(at, 0, 4 * count))
    monkeypatch.setattr(gpu, "limits", lambda device: LIMITS)
    monkeypatch.setattr(gpu, "is_hopper", lambda device: gpu.limits(device).capability == gpu.HOPPER)
    monkeypatch.setattr(tma, "tensor_map", lambda device, *words: struct.pack("4q96x", *words))
    monkeypatch.setattr(streams, "reply", Reply)
    take_cpu_calls(monkeypatch)


def take_cpu_calls(monkeypatch):
    """Give CPU tensors each family's GPU code."""
    monkeypatch.setitem(backend._BY_DEVICE, "cpu", "cuda")
