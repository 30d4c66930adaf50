"""What each implementation of the sketches offers."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from .._runtime import Implementation, chooser
from ._layout import Product


class SketchBackend(Protocol):
    """Its tensors are not empty."""

    def prepare(self, product: Product, /) -> Callable[[Tensor, Tensor, int], Tensor]:
        """Do all that depends only on the sizes. The result takes x, the recipe and the offset."""


@chooser
def backend_for(implementation: Implementation) -> SketchBackend:
    if implementation == "cpu":
        from . import _cpu

        return _cpu
    from . import _cuda, reference

    return _cuda if implementation == "cuda" else reference
