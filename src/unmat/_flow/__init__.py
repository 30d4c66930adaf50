"""Exact transport in whole amounts, and the passes over costs that edge generation makes."""

from .problem import FACTOR, MAX_SIDE, Amounts, Costs, check_sides
from .solve import solve_flows
from .whole import fits_whole

__all__ = ["FACTOR", "MAX_SIDE", "Amounts", "Costs", "check_sides", "fits_whole", "solve_flows"]
