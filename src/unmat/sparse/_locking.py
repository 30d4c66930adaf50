"""Decorators that serialise an accumulator's methods, across threads and streams."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

from .._runtime import is_capturing, uncompiled

_Method = TypeVar("_Method", bound=Callable[..., Any])


def queued(method: _Method) -> _Method:
    """For a method that only queues operators, so that it can be captured and compiled."""

    @functools.wraps(method)
    def call(self: Any, *arguments: Any) -> Any:
        if is_compiling():
            return method(self, *arguments)
        with self._lock:
            self._store.enter()
            return method(self, *arguments)

    return cast(_Method, call)


def refuse_capture(device: torch.device) -> None:
    """Raise before a wait would spoil a capture."""
    if is_capturing(device):
        raise RuntimeError(
            "This call cannot be captured into a CUDA graph. Of an accumulator's methods, add and lookup "
            "with check=False, clear, scale_ and clamp_ can; call reserve before the capture."
        )


def eager(method: _Method) -> _Method:
    """For a method that waits for the device or moves the table. It breaks a compiled graph."""

    @functools.wraps(method)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        refuse_capture(self._device)
        with self._lock:
            self._store.enter()
            return method(self, *arguments, **options)

    return cast(_Method, uncompiled(call))
