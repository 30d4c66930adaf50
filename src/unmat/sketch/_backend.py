"""What each implementation of the sketches offers."""

from typing import Protocol

from torch import Tensor

from .._runtime import Implementation, chooser
from ._layout import Layout


class SketchBackend(Protocol):
    """Its tensors are not empty."""

    def multiply(
        self, x: Tensor, recipe: Tensor, layout: Layout, offset: int, width: int, lifts: bool, /
    ) -> Tensor:
        """Take [..., width] to [..., sketch_dim] by the columns from ``offset``, or back if it ``lifts``."""


@chooser
def backend_for(implementation: Implementation) -> SketchBackend:
    if implementation == "cpu":
        from . import _cpu

        return _cpu
    from . import _cuda, reference

    return _cuda if implementation == "cuda" else reference
