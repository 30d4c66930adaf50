"""What each implementation of transport offers."""

from typing import Protocol

from torch import Tensor

from .._runtime import Implementation, chooser
from ._barycenter_reference import Solution
from ._coupling import Coupling
from ._problem import Problem, Settings
from ._shards import Shards


class TransportBackend(Protocol):
    """Its batches are flat and not empty, and its solutions are packed."""

    def solve(self, problem: Problem, start: Tensor | None, settings: Settings, /) -> Tensor:
        """Solve a batch."""

    def solve_shard(
        self, problem: Problem, start: Tensor | None, settings: Settings, shards: Shards, /
    ) -> Tensor:
        """Run Sinkhorn on a process's rows."""

    def coupling(self, problem: Problem, packed: Tensor, settings: Settings, what: str, /) -> Coupling:
        """Return the quickest way to sum over a solution for this reading."""

    def barycenter(
        self, cost: Tensor, histograms: Tensor, weights: Tensor, settings: Settings, /
    ) -> Solution:
        """Take contiguous float64 ``histograms`` [B, S, N] and ``weights`` [B, S], which sum to 1."""

    def route(self, logits: Tensor, mask: Tensor | None, top_k: int, capacity_factor: float, /) -> Tensor:
        """Return the experts [B, tokens, top_k] of ``logits`` [B, tokens, experts], best first."""


@chooser
def backend_for(implementation: Implementation) -> TransportBackend:
    if implementation == "cpu":
        from . import _cpu

        return _cpu
    from . import _cuda, reference

    return _cuda if implementation == "cuda" else reference
