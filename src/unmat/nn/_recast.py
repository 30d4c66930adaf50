"""Converted modules that keep the dense one's class, and so all that it does beside using its weights."""

import copy
import functools
from typing import Any, Self

from torch import nn

from .._runtime.torch_compat import members_of
from . import _dispatched
from ._converted import Converted


def _shallow_copy(module: nn.Module, kind: type[Any]) -> Any:
    twin = object.__new__(kind)
    vars(twin).update(
        {
            name: copy.copy(value) if isinstance(value, (dict, set)) else value
            for name, value in vars(module).items()
        }
    )
    _dispatched.forget_hook(twin)
    return twin


class Recast(Converted):
    """Its subclass for a dense module's class is made when it is first needed."""

    _family: type["Recast"]
    _dense_class: type[nn.Module]

    @classmethod
    def _bases(cls, dense_class: type[nn.Module]) -> tuple[type, ...]:
        return cls, dense_class

    @classmethod
    def _without_weights(cls, dense: nn.Module, replaced: tuple[str, ...]) -> Self:
        module = _shallow_copy(dense, _subclass(cls, type(dense)))  # type: ignore[arg-type]
        module._replaced = replaced
        for name in replaced:
            del members_of(module).parameters[name]
        return module

    def _with_weights(self, weights: dict[str, nn.Parameter], own: str) -> nn.Module:
        """Undo that, and drop our ``own`` attribute."""
        dense = _shallow_copy(self, self._dense_class)
        delattr(dense, own)
        del dense._replaced
        members_of(dense).parameters.update(weights)
        return dense

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._family, self._dense_class), self.__getstate__()


@functools.cache
def _subclass(family: type[Recast], dense_class: type[nn.Module]) -> type[Recast]:
    members = {"_family": family, "_dense_class": dense_class, "__module__": family.__module__}
    return type(f"Lattice{dense_class.__name__}", family._bases(dense_class), members)


def _blank(family: type[Recast], dense_class: Any) -> Recast:
    return object.__new__(_subclass(family, dense_class))
