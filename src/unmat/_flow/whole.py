"""Solves a batch by the simplex alone, on all its pairs."""

import math

import torch
from torch import Tensor

from .._runtime import choose_implementation
from . import reference
from ._backend import backend_for
from .network import COLD_REACH, Network, first_forest
from .problem import Amounts, Costs
from .result import PIVOTS_A_NODE, Flow, flow_of, magnitude_of

# With more pairs, edge generation is quicker. On a GPU, a batch's whole problems run side by side.
MAX_WHOLE_COSTS, WHOLE_COSTS_A_PROBLEM = 1 << 22, 1 << 16


def fits_whole(batch: int, n: int, m: int, device: torch.device) -> bool:
    """Say whether the simplex takes all the pairs, which on a GPU is one launch and no wait."""
    return n * m <= min(
        MAX_WHOLE_COSTS, math.inf if device.type == "cpu" else (batch + 3) * WHOLE_COSTS_A_PROBLEM
    )


def _least(offers: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return offers.min(2, keepdim=True) if count == 1 else offers.topk(count, largest=False)


def solve_whole(costs: Costs, amounts: Amounts, backend: str | None) -> Flow:
    """Start from the backend's prices, or else from 0."""
    supplies, demands, spare, per_row = amounts
    matrix, unit_rows = costs.whole(supplies > 0, demands > 0), supplies.shape[1] * (per_row > 1)
    is_valid = matrix.amin((1, 2)) > -math.inf
    matrix.nan_to_num_(math.inf, math.inf, math.inf)
    if spare is not None:
        free = matrix.new_zeros(demands.shape).masked_fill_((spare[:, None] == 0) | (demands == 0), math.inf)
        matrix, supplies = torch.cat([matrix, free[:, None]], 1), torch.cat([supplies, spare[:, None]], 1)
    _, n, m = matrix.shape
    network = Network(n, m, matrix.flatten(1), None, None, demands.contiguous(), unit_rows)
    is_reference = choose_implementation(backend, matrix.device) == "reference"
    start = None if is_reference else backend_for(backend, matrix.device).warm_prices(network, supplies)
    prices, reaches = start or (matrix.new_zeros(demands.shape), None)
    chosen = _least(matrix + prices[:, None] if start else matrix, per_row)[1]
    chosen += torch.arange(0, n * m, m, device=matrix.device)[:, None]
    forest = first_forest(network, chosen, supplies, prices)
    optimise = reference.optimise if is_reference else backend_for(backend, matrix.device).optimise
    reaches = COLD_REACH * magnitude_of(network, forest) if reaches is None else reaches
    is_optimal = optimise(network, forest, reaches, PIVOTS_A_NODE * (n + m))
    flow = flow_of(network, forest, _least(matrix + forest.potentials[:, None, n:], per_row)[0], is_optimal)
    return flow._replace(gap=flow.gap.masked_fill(~is_valid, math.nan))
