"""Keeps PyTorch's global switches from lowering the precision of an operator's own products."""

import contextlib
from typing import Any

import torch

from .torch_compat import is_any_autocast_on


def is_autocasting(device: torch.device) -> bool:
    """Say whether autocast is on for ``device``."""
    return is_any_autocast_on() and device.type != "meta" and torch.is_autocast_enabled(device.type)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which autocast is off for ``device``."""
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else contextlib.nullcontext()


def rounds_float32_products(device: torch.device) -> bool:
    """Say whether the user has let float32 products on ``device`` run in TF32 or bfloat16."""
    library: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision in ("tf32", "bf16")


def product_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the type in which products of ``dtype`` values keep at least float32's precision."""
    return torch.float64 if dtype == torch.float64 or rounds_float32_products(device) else torch.float32
