"""Which implementation a call runs."""

import functools
import os
from typing import Literal

import torch

Backend = Literal["auto", "kernel", "reference"]
Implementation = Literal["cuda", "cpu", "reference"]


def check_backend(name: str, backend: str) -> None:
    """Refuse an unknown backend."""
    if backend not in ("auto", "kernel", "reference"):
        raise ValueError(f"{name} must be 'auto', 'kernel' or 'reference'; got {backend!r}.")


def choose_implementation(backend: str | None, device: torch.device) -> Implementation:
    """Pick the code for tensors on ``device``. A CUDA tensor gets the reference only on request."""
    return _choice(backend or os.environ.get("UNMAT_BACKEND"), device)


@functools.cache
def _choice(backend: str | None, device: torch.device) -> Implementation:
    if backend:
        check_backend("UNMAT_BACKEND", backend)  # A caller's own was checked with the other arguments.
    if backend != "reference" and device.type in ("cuda", "cpu"):
        return "cuda" if device.type == "cuda" else "cpu"
    if backend == "kernel":
        raise ValueError(f"backend='kernel' needs tensors on a CUDA device or the CPU; got {device}.")
    return "reference"
