"""What transport offers the packages above it, beside its public names."""

from ._arguments import Relax, checked_problem, checked_settings, checked_switch, mass_tolerance, scaled_to
from ._backend import backend_for
from ._coupling import Coupling
from ._epsilon import Epsilon, mean_cost, scaled, total_cost
from ._failures import check_outcome, fault_of_points, fault_of_side, first_failure
from ._ops import coupling_for, differentiable_once, solve_op
from ._problem import ROWS, Problem, Settings, pack, potentials
from ._readings import pull_back, read
from ._retry import solve_with_retry
from ._shards import Shards
from ._solve import checked_start

__all__ = [
    "ROWS",
    "Coupling",
    "Epsilon",
    "Problem",
    "Relax",
    "Settings",
    "Shards",
    "backend_for",
    "check_outcome",
    "checked_problem",
    "checked_settings",
    "checked_start",
    "checked_switch",
    "coupling_for",
    "differentiable_once",
    "fault_of_points",
    "fault_of_side",
    "first_failure",
    "mass_tolerance",
    "mean_cost",
    "pack",
    "potentials",
    "pull_back",
    "read",
    "scaled",
    "scaled_to",
    "solve_op",
    "solve_with_retry",
    "total_cost",
]  # fmt: skip
