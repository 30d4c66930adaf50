"""The flow solver on a GPU."""

from torch import Tensor

from ..._core.costs import PointCosts
from ..edges import EdgeSource
from .screen import screen_of
from .simplex import optimise
from .smoothing import balance
from .sources import MatrixEdges, PointEdges
from .warm_start import warm_prices

__all__ = ["balance", "edge_source", "optimise", "warm_prices"]


def edge_source(costs: Tensor | PointCosts, factor: float) -> EdgeSource:
    if isinstance(costs, PointCosts):
        return PointEdges(costs, factor, screen_of(costs, factor))
    return MatrixEdges(costs, factor)
