"""Every CUDA kernel and its variants, for ``unmat compile``, the compile tests and the sanitizer."""

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from .launch import Kernel
from .source import PACKAGE

_Factory = TypeVar("_Factory", bound=Callable[..., Kernel])
Variants = Iterable[tuple[Any, ...]]

_REGISTERED: list[tuple[Callable[..., Kernel], list[tuple[Any, ...]], list[tuple[Any, ...]]]] = []


def kernel_variants(usual: Variants = ((),), rare: Variants = ()) -> Callable[[_Factory], _Factory]:
    """Register and cache the function that makes a kernel's variants. Each variant is its arguments.

    The ``usual`` ones are compiled ahead of time. With the ``rare`` ones, they reach all of its code.
    """

    def register(factory: _Factory) -> _Factory:
        _REGISTERED.append((functools.cache(factory), list(usual), list(rare)))
        return cast(_Factory, _REGISTERED[-1][0])

    return register


def kernels(only_usual: bool = False) -> list[Kernel]:
    """Return the variants of all the package's kernels, in the same order in every process."""
    for file in PACKAGE.rglob("*.cu"):
        importlib.import_module(".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts))
    found = [make(*one) for make, usual, rare in _REGISTERED for one in usual + ([] if only_usual else rare)]
    return sorted(dict.fromkeys(found), key=lambda kernel: kernel.path)
