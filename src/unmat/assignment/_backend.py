"""What each implementation of assignment offers."""

from typing import Protocol

import torch
from torch import Tensor

from .._runtime import Implementation, chooser
from ._matching import GraphSolvers
from ._problem import Masks, Scaling, Shape, Solver


class AssignmentBackend(Protocol):
    """Its batches are flat and not empty, and its results are packed."""

    def prepare(self, shape: Shape, dtype: torch.dtype, device: torch.device, scaling: Scaling, /) -> Solver:
        """Do all that depends only on the size and options, since a small batch is solved in microseconds."""

    def prepare_waiting(
        self, shape: Shape, dtype: torch.dtype, device: torch.device, scaling: Scaling, /
    ) -> Solver:
        """The same, for a caller that waits for the result anyway, so that the host may steer the solve."""

    def solve_implicit(self, q: Tensor, k: Tensor, metric: str, masks: Masks, scaling: Scaling, /) -> Tensor:
        """Match points [B, N, D] to points [B, M, D]."""


@chooser
def backend_for(implementation: Implementation) -> AssignmentBackend:
    if implementation == "cpu":
        from . import _cpu

        return _cpu
    from . import _cuda, reference

    return _cuda if implementation == "cuda" else reference


@chooser
def graph_solvers_for(implementation: Implementation) -> GraphSolvers:
    """The reference has none: it takes a graph as a dense matrix."""
    if implementation == "cpu":
        from ._cpu import graph_solvers as on_cpu

        return on_cpu
    from ._cuda import graph_solvers

    return graph_solvers
