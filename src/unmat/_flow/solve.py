"""Solves a batch: small problems whole and together, and large ones by edge generation."""

import torch

from .._core.costs import TILE_ELEMENTS
from .._runtime import choose_implementation, slices
from .large import solve_large
from .problem import Amounts, Costs
from .result import Flow
from .whole import fits_whole, solve_whole


def solve_flows(costs: Costs, amounts: Amounts, backend: str | None) -> Flow:
    """Send the amounts at the least cost. No size is 0."""
    (batch, n), m, device = amounts.supplies.shape, amounts.demands.shape[1], costs.first.device
    is_whole = choose_implementation(backend, device) == "reference" or fits_whole(batch, n, m, device)
    at_once = TILE_ELEMENTS // 8 if device.type == "cpu" else 4 * TILE_ELEMENTS
    step, solve = (max(1, at_once // (n * m)), solve_whole) if is_whole else (1, solve_large)
    pieces = [solve(costs.take(some), amounts.take(some), backend) for some in slices(batch, step)]
    return pieces[0] if len(pieces) == 1 else Flow(*map(torch.cat, zip(*pieces, strict=True)))
