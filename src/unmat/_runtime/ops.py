"""Registration of operators with PyTorch's dispatcher."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .torch_compat import are_transforms_active, count_dispatch_modes, is_jit_tracing

LIBRARY = torch.library.Library("unmat", "FRAGMENT")
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
Function = TypeVar("Function", bound=Callable[..., Any])

# While set, it gets each direct call instead: the operator's name, its function and the arguments.
Interceptor = Callable[[str, Callable[..., Any], tuple[Any, ...]], Any]
INTERCEPTOR: ContextVar[Interceptor | None] = ContextVar("unmat_interceptor", default=None)


def is_watched() -> bool:
    """Say whether something traces or transforms the operators that are called."""
    return is_compiling() or count_dispatch_modes() > 0 or are_transforms_active() or is_jit_tracing()


def uncompiled(function: Function) -> Function:
    """Make a function break a compiled graph. ``compiler.disable`` would import the compiler at once."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return (torch.compiler.disable(function) if is_compiling() else function)(*arguments, **options)

    return cast(Function, call)


def define_op(schema: str, fake: Callable[..., Any]) -> Callable[[Function], Function]:
    """Register a function as ``torch.ops.unmat.<name>``, with no gradient of its own.

    The dispatcher costs about 5 µs, as much as a small kernel takes, so a call of the decorated function
    goes through it only when something traces or transforms the call.
    """
    return functools.partial(_register, schema, fake)


def _register(schema: str, fake: Callable[..., Any], run: Callable[..., Any]) -> Any:
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"unmat::{name}", fake, lib=LIBRARY)
    op = getattr(torch.ops.unmat, name).default
    kinds = schema.partition("(")[2].partition(" -> ")[0].split(", ")
    tensors = [at for at, kind in enumerate(kinds) if kind.startswith("Tensor")]

    @functools.wraps(run)
    def call(*arguments: Any) -> Any:
        if is_watched():
            return op(*arguments)
        for at in tensors:
            tensor = arguments[at]
            if tensor is not None and (type(tensor) is not Tensor or tensor.is_meta or tensor.is_neg()):
                return op(*arguments)
        intercept = INTERCEPTOR.get()
        return run(*arguments) if intercept is None else intercept(name, run, arguments)

    return call
