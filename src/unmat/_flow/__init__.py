"""Exact transport in whole amounts, and the passes over costs that edge generation makes."""

from .result import Flow
from .solve import FACTOR, MAX_SIDE, Amounts, Costs, check_sides, fits_whole, solve_flows

__all__ = ["FACTOR", "MAX_SIDE", "Amounts", "Costs", "Flow", "check_sides", "fits_whole", "solve_flows"]
