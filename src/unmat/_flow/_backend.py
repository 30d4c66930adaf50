"""What each implementation of the flow solver offers."""

from typing import Protocol

from torch import Tensor

from .._core.costs import PointCosts
from .._runtime import Implementation, chooser
from .edges import EdgeSource
from .network import Forest, Network
from .smoothing import Scaled


class FlowBackend(Protocol):
    """The reference has only the first of these, since it takes every problem whole."""

    def optimise(self, network: Network, forest: Forest, reaches: Tensor, budget: int, /) -> Tensor:
        """Pivot in place, at most ``budget`` times, and return which forests [B] are optimal.

        Trees with an excess are raised, first by ``reaches`` [B], until it leaves them or never can.
        """

    def warm_prices(self, network: Network, supplies: Tensor, /) -> tuple[Tensor, Tensor] | None:
        """Return prices [B, M] and their ``reaches`` for a network of all pairs, or None to start from 0."""

    def balance(self, scaled: Scaled, rounds: int, tolerance: float, /) -> Tensor:
        """Take rounds of Sinkhorn's in place, up to a ``tolerance`` on the summed error, which it returns."""

    def edge_source(self, costs: Tensor | PointCosts, factor: float, /) -> EdgeSource:
        """Take a matrix of floats, or one problem's points."""


@chooser
def backend_for(implementation: Implementation) -> FlowBackend:
    if implementation == "cpu":
        from . import _cpu

        return _cpu
    from . import _cuda

    return _cuda
