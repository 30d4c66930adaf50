"""A sketched layer's two products: by our kernels where those win, and otherwise by PyTorch's own.

The kernels serve only inference: a backward pass in Python would cost the host more than they save the GPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from .._runtime import (
    PLAIN_TENSORS,
    choose_implementation,
    define_op,
    gpu,
    is_autocasting,
    is_watched,
    without_autocast,
)
from .._runtime.torch_compat import are_transforms_active, is_exporting, is_forward_ad_on
from . import _cuda
from ._stacks import viewed

_HALVES = (torch.float16, torch.bfloat16)
_AUTOCAST = (*_HALVES, torch.float32)


def _is_inference(tensors: Sequence[Tensor], device: torch.device, dtypes: Sequence[torch.dtype]) -> bool:
    """Say whether these are ordinary tensors of which no derivative can be asked."""
    records = torch.is_grad_enabled()
    for tensor in tensors:
        if type(tensor) not in PLAIN_TENSORS or (records and tensor.requires_grad):
            return False
        if tensor.dtype not in dtypes or tensor.device != device:
            return False
    return not is_forward_ad_on() and tensors[0].layout == torch.strided and not tensors[0].is_nested


def _fused(x: Tensor, down: Tensor, up: Tensor, bias: Tensor | None, backend: str | None) -> Tensor | None:
    """Return the kernels' result, or None to leave the call, or its refusal, to PyTorch."""
    if type(x) not in PLAIN_TENSORS or not gpu.is_hopper(device := x.device):
        return None
    casts, tensors = is_autocasting(device), (x, down, up) if bias is None else (x, down, up, bias)
    dtype = torch.get_autocast_dtype(device.type) if casts else x.dtype
    if dtype not in _HALVES or not _is_inference(tensors, device, _AUTOCAST if casts else (dtype,)):
        return None
    if (multiply := _cuda.bind(x.shape, down.shape, shape := up.shape, dtype, device)) is None:
        return None
    if (bias is not None and bias.shape != (shape[0],)) or choose_implementation(backend, device) != "cuda":
        return None
    if casts:
        return multiply(x.to(dtype), down.to(dtype), up.to(dtype), None if bias is None else bias.to(dtype))
    return multiply(x, down, up, bias)


def product(x: Tensor, down: Tensor, up: Tensor, bias: Tensor | None, backend: str | None) -> Tensor:
    """Return x downᵀ upᵀ + bias."""
    if type(down) is Tensor and not is_watched() and (y := _fused(x, down, up, bias, backend)) is not None:
        return y
    return linear(linear(x, down), up, bias)


def _fake(x: Tensor, factors: Sequence[Tensor], bias: Tensor | None, backend: str | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], factors[-1].shape[1])


@define_op("_sketched_linear(Tensor x, Tensor[] factors, Tensor? bias, str? backend) -> Tensor", _fake)
def _sketched_linear(
    x: Tensor, factors: Sequence[Tensor], bias: Tensor | None, backend: str | None
) -> Tensor:
    s1, u2, u1, s2 = factors
    with torch.no_grad(), without_autocast(x.device):
        return product(x, viewed(s1, u2), viewed(u1, s2).T, bias, backend).contiguous()


def compiled_inference(
    x: Tensor, factors: Sequence[Tensor], bias: Tensor | None, backend: str | None
) -> Tensor | None:
    """Return the product as one operator, where ``torch.compile`` needs no derivative of it.

    The compiler cannot know that the factors are joined, and would copy them at every call.
    """
    if is_exporting() or are_transforms_active():
        return None
    device, dtype = x.device, factors[0].dtype
    if is_autocasting(device):
        if torch.get_autocast_dtype(device.type) != dtype or x.dtype not in _AUTOCAST:
            return None  # Casting the factors is a copy anyway.
        x = x.to(dtype)
    tensors = [x, *factors] if bias is None else [x, *factors, bias]
    return _sketched_linear(x, factors, bias, backend) if _is_inference(tensors, device, (dtype,)) else None
