"""Registers operators that are linear in their first argument, with derivatives of any order in both modes.

The derivative is the operator's own autograd kernel, as a built-in's is. ``register_autograd`` would not
work under ``torch.func``, and Dynamo drops the backward of an ``autograd.Function`` inside ``func.grad``.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from .ops import LIBRARY, define_op


def may_be_differentiated(x: Tensor) -> bool:
    """Say whether either mode of autograd may want a derivative in x."""
    return (x.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0


def define_linear_op(
    schema: str,
    run: Callable[..., Tensor],
    fake: Callable[..., Tensor],
    *,
    vmap: Callable[..., tuple[Tensor, int]],
    adjoint: Callable[..., tuple[Any, ...]],
    copies_options: bool = True,
) -> Callable[..., Tensor]:
    """Register ``torch.ops.unmat.<name>(x, *options)``, and return the way to call it.

    ``adjoint(*options)`` gives the options with which the operator is its own transpose. Tensors among them
    are copied for the backward pass, unless they are too large for that and ``copies_options`` is off.
    """
    name = schema.partition("(")[0]
    plain_call = define_op(schema, run, fake)
    op = getattr(torch.ops.unmat, name).default

    def below_autograd(keys: Any, *arguments: Any) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def forward(ctx: Any, x: Tensor, keys: Any, options: tuple[Any, ...]) -> Tensor:
        # Copied, because DistributedDataParallel rewrites a module's buffers at each forward.
        ctx.options = [
            option.clone() if copies_options and isinstance(option, Tensor) else option for option in options
        ]
        # A Function turns both modes off, and the transforms outside this one still need them.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return below_autograd(keys, x, *options)

    # These two always dispatch: the batches of ``is_grads_batched`` look like plain tensors to Python.
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return op(gradient, *adjoint(*ctx.options)), None, None

    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return op(tangent, *ctx.options)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    function: Any = type(name.title().replace("_", ""), (_SingleLevelFunction,), methods)

    def with_autograd(keys: Any, x: Tensor, *options: Any) -> Tensor:
        if not may_be_differentiated(x):
            return below_autograd(keys, x, *options)
        with enable_single_level_autograd_function():
            return function.apply(x, keys, options)

    def call(x: Tensor, *options: Any) -> Tensor:
        return op(x, *options) if may_be_differentiated(x) else plain_call(x, *options)

    LIBRARY.impl(name, with_autograd, "Autograd", with_keyset=True)
    torch.library.register_vmap(op, vmap, lib=LIBRARY)
    return call
