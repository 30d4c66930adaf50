"""Optimal matching of rows to columns, or of two sets of vectors: one-to-one, or with capacities."""

from ._allocate import Allocation, allocate, allocate_implicit
from ._lap import lapjv
from ._permutation import permutation
from ._result import Assignment, Status
from ._scipy import linear_sum_assignment, min_weight_full_bipartite_matching
from ._solve import solve, solve_implicit

__all__ = [
    "Allocation",
    "Assignment",
    "Status",
    "allocate",
    "allocate_implicit",
    "lapjv",
    "linear_sum_assignment",
    "min_weight_full_bipartite_matching",
    "permutation",
    "solve",
    "solve_implicit",
]
