"""Which implementation a call runs."""

import functools
import os
from typing import Literal

import torch

Backend = Literal["auto", "kernel", "reference"]
Implementation = Literal["cuda", "cpu", "reference"]

_VARIABLE = "UNMAT_BACKEND"

# Returns a value that changes with the variable, for the keys of caches. It reads the dictionary
# behind os.environ, whose own lookup of an unset name takes a microsecond.
default_backend_key = functools.partial(
    getattr(os.environ, "_data", os.environ).get, os.environ.encodekey(_VARIABLE)
)


def check_backend(name: str, backend: str) -> None:
    """Refuse an unknown backend."""
    if backend not in ("auto", "kernel", "reference"):
        raise ValueError(f"{name} must be 'auto', 'kernel' or 'reference'; got {backend!r}.")


def choose_implementation(backend: str | None, device: torch.device) -> Implementation:
    """Pick the code for tensors on ``device``. A CUDA tensor gets the reference only on request."""
    if backend is None:
        backend = os.environ.get(_VARIABLE) or "auto"
        check_backend(_VARIABLE, backend)
    if backend != "reference" and device.type in ("cuda", "cpu"):
        return "cuda" if device.type == "cuda" else "cpu"
    if backend == "kernel":
        raise ValueError(f"backend='kernel' needs tensors on a CUDA device or the CPU; got {device}.")
    return "reference"
