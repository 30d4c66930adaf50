"""Which implementation a call runs."""

import functools
import os
from collections.abc import Callable
from typing import Literal, TypeVar

import torch

Backend = Literal["auto", "kernel", "reference"]
Implementation = Literal["cuda", "cpu", "reference"]
_Module = TypeVar("_Module")

_VARIABLE = "UNMAT_BACKEND"
_BY_DEVICE: dict[str, Implementation] = {"cuda": "cuda", "cpu": "cpu"}
_NAMES = (None, "auto", "kernel", "reference")
# Any call may find it changed, so it is part of the key of whatever keeps a choice.
default_backend = functools.partial(os.environ.get, _VARIABLE)


def check_backend(backend: str | None, name: str = "backend") -> None:
    """Refuse an unknown backend."""
    if backend not in _NAMES:
        raise ValueError(f"{name} must be 'auto', 'kernel' or 'reference'; got {backend!r}.")


def choose_implementation(backend: str | None, device: torch.device) -> Implementation:
    """Pick the code for tensors on ``device``. A CUDA tensor gets the reference only on request."""
    name = (default_backend() or None) if backend is None else backend
    if name is not None:
        check_backend(name, _VARIABLE if backend is None else "backend")
    if name != "reference" and (implementation := _BY_DEVICE.get(device.type)):
        return implementation
    if name == "kernel":
        raise ValueError(f"backend='kernel' needs tensors on a CUDA device or the CPU; got {device}.")
    return "reference"


def chooser(load: Callable[[Implementation], _Module]) -> Callable[[str | None, torch.device], _Module]:
    """Turn the function that imports a family's implementation into the one that picks it for a call.

    The import waits until then, since it may bring Numba.
    """
    load = functools.cache(load)
    return lambda backend, device: load(choose_implementation(backend, device))
