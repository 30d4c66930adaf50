"""When a sketched layer runs as one kernel, and that kernel as a differentiable operator."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_exporting
from torch.nn.functional import linear

from .._runtime import launch
from .._runtime.backend import choose_implementation
from .._runtime.ops import PLAIN_TENSORS, define_op
from .._runtime.precision import is_autocasting, without_autocast
from . import _cuda
from ._stacks import ROW_MULTIPLE, stacked

MAX_WIDTH = _cuda.TILE
_MAX_SIZE = 2**30
_HALVES = (torch.float16, torch.bfloat16)


def _fake(
    x: Tensor, s1: Tensor, u2: Tensor, u1: Tensor, s2: Tensor, bias: Tensor | None, keeps_inner: bool
) -> tuple[Tensor, Tensor]:
    rows = x.numel() // x.shape[-1] if keeps_inner else 0
    return x.new_empty(*x.shape[:-1], u1.shape[1]), x.new_empty(rows, MAX_WIDTH)


_multiply = define_op(
    "_low_rank(Tensor x, Tensor s1, Tensor u2, Tensor u1, Tensor s2, Tensor? bias, bool keeps_inner) "
    "-> (Tensor, Tensor)",
    _cuda.multiply,
    _fake,
)


def _halves(inner: Tensor, outer: Tensor, top: Tensor, bottom: Tensor) -> tuple[Tensor, Tensor]:
    """Return a factor's gradient, in the parts that it is stored in."""
    whole = inner.T @ outer
    return whole[: top.shape[0]], whole[top.shape[0] : top.shape[0] + bottom.shape[0]]


class _LowRank(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, s1: Tensor, u2: Tensor, u1: Tensor, s2: Tensor, bias: Tensor | None
    ) -> Tensor:
        is_trained = s1.requires_grad or u2.requires_grad or u1.requires_grad or s2.requires_grad
        y, inner = _multiply(x, s1, u2, u1, s2, bias, is_trained)
        ctx.save_for_backward(x if is_trained else None, inner, s1, u2, u1, s2)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, inner, s1, u2, u1, s2 = ctx.saved_tensors
        wanted, rows = ctx.needs_input_grad, upstream.reshape(-1, u1.shape[1])
        wants_down, wants_up = wanted[1] or wanted[2], wanted[3] or wanted[4]
        of_x = of_inner = None
        with without_autocast(upstream.device):
            if torch.is_grad_enabled() and wants_up:  # The gradient will be differentiated.
                inner = linear(x.reshape(-1, s1.shape[1]), stacked(s1, u2))
            if wanted[0] and not torch.is_grad_enabled():
                # Dispatched, since the batches of ``is_grads_batched`` look like plain tensors to Python.
                of_x, of_inner = torch.ops.unmat._low_rank.default(upstream, u1, s2, s1, u2, None, wants_down)
            elif wanted[0] or wants_down:
                of_inner = linear(rows, stacked(u1, s2))
                of_x = (of_inner @ stacked(s1, u2)).view(*upstream.shape[:-1], -1) if wanted[0] else None
            of_down: tuple[Tensor | None, ...] = None, None
            if of_inner is not None and wants_down:
                of_down = _halves(of_inner, x.reshape(-1, s1.shape[1]), s1, u2)
            of_up = _halves(inner, rows, u1, s2) if wants_up else (None, None)
            return of_x, *of_down, *of_up, rows.sum(0) if wanted[5] else None


def _has_kernel(device: torch.device, backend: str | None) -> bool:
    if choose_implementation(backend, device) != "cuda" or torch.version.hip:
        return False
    if is_compiling():
        return torch.cuda.get_device_capability(device) == (9, 0)
    return launch.is_hopper(device)


def _is_watched() -> bool:
    """Say whether something is at work that knows PyTorch's own products, and not this one."""
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return is_exporting() if is_compiling() else _is_tracing() or _len_torch_dispatch_stack() > 0


def _sizes_suit(x: Tensor, s1: Tensor, u2: Tensor, u1: Tensor, s2: Tensor, bias: Tensor | None) -> bool:
    (first, inputs), (second, outputs) = s1.shape, s2.shape
    rows = x.numel() // inputs
    return (
        (x.shape[-1], u2.shape, u1.shape) == (inputs, (second, inputs), (first, outputs))
        and (bias is None or bias.shape == (outputs,))
        and first + second <= MAX_WIDTH
        and inputs % ROW_MULTIPLE == outputs % ROW_MULTIPLE == 0
        and 0 < rows <= _MAX_SIZE
        and max(inputs, outputs) <= _MAX_SIZE
        and _cuda.wins(rows, inputs, outputs)
    )


def try_product(
    x: Tensor, s1: Tensor, u2: Tensor, u1: Tensor, s2: Tensor, bias: Tensor | None, backend: str | None
) -> Tensor | None:
    """Return (x A) B + bias from the fused kernel, or None to leave the call to PyTorch's products."""
    if type(x) not in PLAIN_TENSORS or not _has_kernel(device := x.device, backend):
        return None
    casts = is_autocasting(device)
    dtype = torch.get_autocast_dtype(device.type) if casts else x.dtype
    if dtype not in _HALVES or x.is_nested or x.layout != torch.strided or _is_watched():
        return None
    accepted, needs_gradient = (*_HALVES, torch.float32) if casts else (dtype,), False
    tensors = [x, s1, u2, u1, s2] if bias is None else [x, s1, u2, u1, s2, bias]
    for tensor in tensors:
        if type(tensor) not in PLAIN_TENSORS or tensor.dtype not in accepted or tensor.device != device:
            return None
        needs_gradient |= tensor.requires_grad
    if not _sizes_suit(x, s1, u2, u1, s2, bias):
        return None
    arguments: list[Tensor | None] = [tensor.to(dtype) for tensor in tensors] if casts else [*tensors]
    if bias is None:
        arguments.append(None)
    if needs_gradient and torch.is_grad_enabled():
        return _LowRank.apply(*arguments)
    return _multiply(*arguments, False)[0]
