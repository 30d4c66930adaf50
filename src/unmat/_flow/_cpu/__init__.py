"""The flow solver on a CPU, with threads over the batch."""

import numpy as np
import torch
from torch import Tensor

from ..._core.costs import PointCosts
from ..._runtime.cpu import run_in_threads, stop_if_cancelled
from ..edges import EdgeSource
from ..network import Forest, Network
from ..smoothing import MOST_SCALING, OVERSHOOT_DELAY, Scaled
from . import simplex, smoothing
from .sources import MatrixEdges, PointEdges

_ALL_PAIRS = np.empty(0, np.int32)


def optimise(network: Network, forest: Forest, reaches: Tensor, budget: int) -> Tensor:
    n, m, costs, rows, columns, demands, unit_rows, least_gain = network
    ends = [_ALL_PAIRS if side is None else side.numpy() for side in (rows, columns)]
    arrays = [part.numpy() for part in (demands, *forest, reaches)]
    optimal = np.empty(len(costs), np.bool_)

    def solve_some(start: int, stop: int) -> None:
        some = slice(start, stop)
        own = (array[some] for array in arrays)
        simplex.solve_each(
            n, m, unit_rows, least_gain, costs.numpy()[some], *ends, *own, budget, optimal[some]
        )

    run_in_threads(solve_some, len(costs), 10 * costs.shape[1], costs.shape[1] * (n + m))
    return torch.from_numpy(optimal)


def warm_prices(network: Network, supplies: Tensor) -> None:
    """Here, Sinkhorn on all pairs would take as long as the pivots that it saves."""


def balance(scaled: Scaled, rounds: int, tolerance: float) -> Tensor:
    arrays = [part.numpy() for part in scaled if isinstance(part, Tensor)]
    for number in range(rounds):
        stop_if_cancelled()
        from_an_end = min(number, rounds - number)
        overshoot = from_an_end / (from_an_end + OVERSHOOT_DELAY)
        if (error := smoothing.balance(*arrays, scaled.unit_rows, MOST_SCALING, overshoot)) <= tolerance:
            break
    return scaled.weights.new_tensor(error)


def edge_source(costs: Tensor | PointCosts, factor: float) -> EdgeSource:
    if isinstance(costs, PointCosts):
        return PointEdges(costs, factor)
    matrix = costs if costs.dtype == torch.float64 else costs.float()
    return MatrixEdges(matrix.contiguous().numpy(), factor, threaded=True)
