"""Registers operators that are linear in their first argument, with derivatives of any order in both modes.

The derivative is the operator's own autograd kernel, as a built-in's is. ``register_autograd`` would not
work under ``torch.func``, and Dynamo drops the backward of an ``autograd.Function`` inside ``func.grad``.
"""

import re
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from . import torch_compat
from .ops import LIBRARY, PLAIN_TENSORS, Function, define_op, is_watched
from .vmap import vmap_rule


def may_be_differentiated(x: Tensor) -> bool:
    """Say whether either mode of autograd may want a derivative in x."""
    return (x.requires_grad and torch.is_grad_enabled()) or torch_compat.is_forward_ad_on()


def is_unrecorded(*tensors: Tensor | None) -> bool:
    """Say whether these are ordinary tensors, whose use neither autograd nor a tracer would record."""
    if is_watched() or torch_compat.is_forward_ad_on():
        return False
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TENSORS
            or (tensor.requires_grad and torch.is_grad_enabled())
            or tensor.is_neg()
        ):
            return False
    return True


def define_linear_op(
    schema: str,
    fake: Callable[..., Tensor],
    takes_any_batch: bool = True,
    copies_options: bool = True,
) -> Callable[[Function], Function]:
    """Register a function as ``torch.ops.unmat.<name>(x, *options)``.

    It is its own transpose, once any option named ``transposed`` is flipped. Tensors among the options
    are copied for the backward pass, unless they are too large for that and ``copies_options`` is off.
    ``takes_any_batch`` says that x is vectors, with any leading dimensions.
    """

    def register(run: Function) -> Function:
        plain_call = define_op(schema, fake)(run)
        op = _with_derivatives(schema, copies_options)

        def call(x: Tensor, *options: Any) -> Tensor:
            return op(x, *options) if may_be_differentiated(x) else plain_call(x, *options)

        torch.library.register_vmap(op, vmap_rule(call, takes_any_batch), lib=LIBRARY)
        return cast(Function, call)

    return register


def _with_derivatives(schema: str, copies_options: bool) -> Any:
    name, *parts = re.split(r"\(|, ", schema)
    op, flips = getattr(torch.ops.unmat, name).default, [part == "bool transposed" for part in parts[1:]]

    def below_autograd(keys: Any, *arguments: Any) -> Tensor:
        with torch_compat.dispatch_below_autograd():
            return op.redispatch(keys & torch_compat.KEYS_AFTER_AUTOGRAD, *arguments)

    def forward(ctx: Any, x: Tensor, keys: Any, options: tuple[Any, ...]) -> Tensor:
        # Copied, because DistributedDataParallel rewrites a module's buffers at each forward.
        ctx.options = [
            option.clone() if copies_options and isinstance(option, Tensor) else option for option in options
        ]
        # A Function turns both modes off, and the transforms outside this one still need them.
        with torch.enable_grad(), torch_compat.set_forward_ad(True):
            return below_autograd(keys, x, *options)

    # These two always dispatch: the batches of ``is_grads_batched`` look like plain tensors to Python.
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        options = [not option if flip else option for option, flip in zip(ctx.options, flips, strict=True)]
        return op(gradient, *options), None, None

    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return op(tangent, *ctx.options)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    function: Any = type(name.title().replace("_", ""), (torch_compat.SingleLevelFunction,), methods)

    def with_autograd(keys: Any, x: Tensor, *options: Any) -> Tensor:
        if not may_be_differentiated(x):
            return below_autograd(keys, x, *options)
        with torch_compat.allow_single_level_function():
            return function.apply(x, keys, options)

    LIBRARY.impl(name, with_autograd, "Autograd", with_keyset=True)
    return op
