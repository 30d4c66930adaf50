"""Which implementation a call runs."""

import functools
import importlib
import os
from types import ModuleType
from typing import Literal

import torch

Backend = Literal["auto", "kernel", "reference"]
Implementation = Literal["cuda", "cpu", "reference"]

_VARIABLE = "UNMAT_BACKEND"
_MODULES = {"cuda": ".._cuda", "cpu": "..cpu", "reference": "..reference"}
_imported = functools.cache(importlib.import_module)

# Returns a value that changes with the variable, for the keys of caches. It reads the dictionary
# behind os.environ, whose own lookup of an unset name takes a microsecond.
default_backend_key = functools.partial(
    getattr(os.environ, "_data", os.environ).get, os.environ.encodekey(_VARIABLE)
)


def check_backend(backend: str | None, name: str = "backend") -> None:
    """Refuse an unknown backend."""
    if backend not in (None, "auto", "kernel", "reference"):
        raise ValueError(f"{name} must be 'auto', 'kernel' or 'reference'; got {backend!r}.")


def choose_implementation(backend: str | None, device: torch.device) -> Implementation:
    """Pick the code for tensors on ``device``. A CUDA tensor gets the reference only on request."""
    if backend is None:
        backend = os.environ.get(_VARIABLE) or "auto"
        check_backend(backend, _VARIABLE)
    else:
        check_backend(backend)
    if backend != "reference" and device.type in ("cuda", "cpu"):
        return "cuda" if device.type == "cuda" else "cpu"
    if backend == "kernel":
        raise ValueError(f"backend='kernel' needs tensors on a CUDA device or the CPU; got {device}.")
    return "reference"


def implementation_for(sibling: str, backend: str | None, device: torch.device) -> ModuleType:
    """Return the module for that choice beside ``sibling``. It is imported late, for it may bring Numba."""
    return _imported(_MODULES[choose_implementation(backend, device)], sibling)
