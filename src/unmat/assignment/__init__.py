"""Optimal one-to-one matching of rows to columns, or of two sets of vectors."""

from ._permutation import permutation
from ._result import Assignment, Status
from ._scipy import linear_sum_assignment
from ._solve import solve, solve_implicit

__all__ = ["Assignment", "Status", "linear_sum_assignment", "permutation", "solve", "solve_implicit"]
