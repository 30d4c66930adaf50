"""From CUDA source to a cubin, by NVRTC, through a cache on disk."""

import contextlib
import functools
import hashlib
import importlib
import os
import tempfile
from pathlib import Path
from typing import Any, Literal

import torch

_DIGEST_BYTES = hashlib.sha256().digest_size
_EMBEDDED = {87, 101}  # Jetson's, whose code runs on no other card
_FIRST_CUDA = {9: "12.0", 10: "12.8", 11: "13.0", 12: "12.8"}  # by the major version of the capability


def install_command() -> str:
    """Return the one that adds the bindings and NVRTC for PyTorch's release of CUDA."""
    return f'pip install "unmat[cu{(torch.version.cuda or "13").partition(".")[0]}]"'


@functools.cache
def cuda_binding(name: str) -> Any:
    """Import a module of ``cuda.bindings``, or say how to get it."""
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise RuntimeError(
            "unmat's CUDA kernels need cuda-bindings, which PyTorch's CUDA build for Linux installs. "
            f"With this one, run: {install_command()}"
        ) from error


def checked(outcome: tuple[Any, ...]) -> Any:
    """Return the value of a ``cuda.bindings`` call, or raise its error."""
    if outcome[0]:
        raise RuntimeError(f"A CUDA call failed with {outcome[0].name}.")
    return outcome[1] if len(outcome) == 2 else outcome[1:]


def _known_capabilities() -> list[int]:
    return checked(cuda_binding("nvrtc").nvrtcGetSupportedArchs())


def target_for(capability: int) -> str:
    """Name the newest architecture that NVRTC knows and the card runs: one of its own major version."""
    known = set(_known_capabilities()) - (_EMBEDDED - {capability})
    usable = [target for target in known if capability // 10 * 10 <= target <= capability]
    if not usable:
        needed = _FIRST_CUDA.get(capability // 10)
        release = f"CUDA {needed} or later" if needed else "a CUDA release that supports it"
        raise RuntimeError(
            f"NVRTC {compiler_version()} cannot compile for this GPU, which is sm_{capability}. "
            f"Install a build of PyTorch for {release}, which brings its own NVRTC."
        )
    return "sm_90a" if max(usable) == 90 else f"sm_{max(usable)}"  # The suffix adds Hopper's instructions.


def compile_source(
    source: str, capability: int, *options: str, output: Literal["CUBIN", "PTX"] = "CUBIN"
) -> tuple[bytes, str]:
    """Compile for ``sm_<capability>``; return the code and the compiler's log. Needs no GPU."""
    nvrtc = cuda_binding("nvrtc")
    target = target_for(capability)
    flags = [flag.encode() for flag in (f"--gpu-architecture={target}", "--std=c++17", *options)]
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"unmat.cu", 0, [], []))
    try:
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        raw_log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, raw_log))
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if failure:
            raise RuntimeError(f"NVRTC could not compile a kernel for sm_{capability}:\n{log}")
        code = bytearray(checked(getattr(nvrtc, f"nvrtcGet{output}Size")(program)))
        checked(getattr(nvrtc, f"nvrtcGet{output}")(program, code))
        return bytes(code), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compiler_version() -> str:
    """Return NVRTC's version, such as ``13.0``."""
    return ".".join(map(str, checked(cuda_binding("nvrtc").nvrtcVersion())))


def cache_folder() -> Path:
    """Return where cubins are kept: ``UNMAT_CACHE_DIR``, or ``unmat`` in the user's cache."""
    if chosen := os.environ.get("UNMAT_CACHE_DIR"):
        return Path(chosen)
    # Unlike Path.expanduser, this does not raise for a user who has no home.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "unmat"  # noqa: PTH111


def cached_cubin(source: str, capability: int) -> bytes:
    """Return the cubin of ``source``. A damaged or unwritable cache costs only a compilation."""
    key = hashlib.sha256(f"{compiler_version()} {capability} {source}".encode()).hexdigest()
    entry = cache_folder() / f"{key}.cubin"
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    cubin, _ = compile_source(source, capability)
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
            draft = Path(folder) / entry.name
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(entry)
    return cubin
