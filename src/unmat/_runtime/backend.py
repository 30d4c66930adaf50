"""Which implementation a call runs."""

import os
from typing import Literal

import torch

Backend = Literal["auto", "kernel", "reference"]
Implementation = Literal["cuda", "cpu", "reference"]


def requested_backend(backend: str | None) -> str:
    """Return the caller's backend, or else the default that ``UNMAT_BACKEND`` sets."""
    source = "backend"
    if backend is None:
        source, backend = "UNMAT_BACKEND", os.environ.get("UNMAT_BACKEND") or "auto"
    if backend not in ("auto", "kernel", "reference"):
        raise ValueError(f"{source} must be 'auto', 'kernel' or 'reference'; got {backend!r}.")
    return backend


def choose_implementation(backend: str | None, device: torch.device) -> Implementation:
    """Pick the code for tensors on ``device``. A CUDA tensor gets the reference only on request."""
    backend = requested_backend(backend)
    if backend == "reference":
        return "reference"
    kind = device.type
    if kind == "cuda":
        return "cuda"
    if kind == "cpu":
        return "cpu"
    if backend == "kernel":
        raise ValueError(f"backend='kernel' needs tensors on a CUDA device or the CPU; got {device}.")
    return "reference"
