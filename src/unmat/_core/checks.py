"""Argument checks. Each error names the argument, what came and what is needed."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

Device = torch.device | str | int | None

FLOATS = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
_INTEGERS = torch.int8, torch.int16, torch.int32, torch.int64
_REAL_DTYPES = FLOATS | {*_INTEGERS, torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64}


def check_dense(name: str, value: object) -> None:
    """Require a tensor that is neither sparse nor nested."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(value).__name__}. Use torch.as_tensor.")
    # The compiler takes only dense tensors, and forbids asking in a backward pass.
    if not is_dynamo_compiling() and (value.layout is not torch.strided or value.is_nested):
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor; got a {kind} one.")


def check_real(name: str, value: Tensor) -> None:
    """Require a dense, real tensor."""
    check_dense(name, value)
    if value.dtype not in _REAL_DTYPES:
        raise TypeError(
            f"{name} must hold booleans, integers or floats of 16 bits or more; got {value.dtype}."
        )


def check_float_dtype(name: str, dtype: torch.dtype) -> None:
    """Require one of the four ordinary float types."""
    if dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64; got {dtype}.")


def check_floats(name: str, value: Tensor) -> None:
    """Require a dense tensor of floats."""
    check_dense(name, value)
    if value.dtype not in FLOATS:
        check_float_dtype(name, value.dtype)


def check_matrices(name: str, value: Tensor, shape: str, hint: str = "") -> None:
    """Require a dense, real tensor of two or more dimensions; ``shape`` words them for the error."""
    check_real(name, value)
    if value.dim() < 2:
        raise ValueError(f"{name} must be {shape}; got shape {tuple(value.shape)}.{hint}")


def checked_device(device: Device) -> torch.device:
    """Return it as its tensors will name it. None is PyTorch's default."""
    return torch.empty(0, device=device).device


def check_same_device(name: str, value: Tensor, other_name: str, device: torch.device) -> None:
    """Require ``value`` to be on the device of another argument."""
    if value.device != device:
        raise ValueError(f"{name} must be on the same device as {other_name}, {device}; got {value.device}.")


def checked_mask(
    name: str, mask: Tensor, shape: Sequence[int], other_name: str, device: torch.device
) -> Tensor:
    """Return a boolean mask expanded to ``shape``, whose batch dimensions it may broadcast over."""
    check_dense(name, mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"{name} must be boolean, True where a point takes part; got {mask.dtype}.")
    check_same_device(name, mask, other_name, device)
    if mask.shape == shape:
        return mask
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    fits = 0 < mask.dim() <= len(shape) and mask.shape[-1] == shape[-1]
    if not fits or any(a not in (1, b) for a, b in pairs):
        raise ValueError(f"{name} must have shape {tuple(shape)}; got {tuple(mask.shape)}.")
    return mask.expand(shape)


def checked_number(
    name: str,
    value: float,
    need: str,
    *,
    above: float = -math.inf,
    at_least: float = -math.inf,
    at_most: float = math.inf,
    below: float = math.inf,
) -> float:
    """Return ``value`` as a finite float within the bounds; ``need`` words that range."""
    if not isinstance(value, (float, int, Real)) or isinstance(value, bool):
        raise TypeError(f"{name} must be {need}; got {type(value).__name__}.")
    if not (above < value < below and at_least <= value <= at_most):
        raise ValueError(f"{name} must be {need}; got {value}.")
    return float(value)


def checked_count(name: str, value: int, need: str, low: int, high: int) -> int:
    """Return ``value`` as an integer from ``low`` to ``high``; ``need`` words that range."""
    if type(value) is int and low <= value <= high:
        return value
    if not isinstance(value, (int, Integral)) or isinstance(value, bool):
        raise TypeError(f"{name} must be {need}; got {type(value).__name__}.")
    if not low <= value <= high:
        raise ValueError(f"{name} must be {need}; got {value}.")
    return int(value)


def checked_seed(seed: int) -> int:
    """Return a seed."""
    return checked_count("seed", seed, "an integer that fits in 64 bits", -(2**63), 2**64 - 1)
