"""Registration of operators with PyTorch's dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("unmat", "FRAGMENT")
_CONSTANTS = frozenset((type(None), bool, int, float, str))


def _is_plain_eager_call(arguments: tuple[Any, ...]) -> bool:
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    ):
        return False
    for argument in arguments:
        kind = type(argument)
        if kind not in _CONSTANTS and (kind is not Tensor or argument.is_meta or argument.is_neg()):
            return False
    return True


def define_op(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Register ``torch.ops.unmat.<name>``, which has no gradient, and return the way to call it.

    The dispatcher costs about 5 µs, as much as a small kernel takes, so the returned function
    goes through it only when something traces or transforms the call.
    """
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"unmat::{name}", fake, lib=_LIBRARY)
    op = getattr(torch.ops.unmat, name).default

    def call(*arguments: Any) -> Any:
        return run(*arguments) if _is_plain_eager_call(arguments) else op(*arguments)

    return call
