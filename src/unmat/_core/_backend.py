"""What each implementation offers of the shared operators."""

from typing import Protocol

from torch import Tensor

from .._runtime import Implementation, chooser


class CoreBackend(Protocol):
    """Its tensors are not empty."""

    def hadamard(self, x: Tensor, /) -> Tensor:
        """Transform the last dimension."""

    def squared_distances(
        self, x: Tensor, y: Tensor, x_norms: Tensor, y_norms: Tensor, share: float, /
    ) -> Tensor:
        """Return [B, N, M] for contiguous float64 points and their squared norms. A NaN norm gives NaN.

        A distance below ``share`` of the two norms is summed from its differences, not from a product.
        """


@chooser
def backend_for(implementation: Implementation) -> CoreBackend:
    if implementation == "cpu":
        from . import _cpu

        return _cpu
    from . import _cuda, reference

    return _cuda if implementation == "cuda" else reference
