"""A matching on a sparse graph, and what a device offers to improve it."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._flow.edges import Edges

_LEAST_ROUNDS, _ROWS_A_ROUND = 1000, 32


class Matching(NamedTuple):
    """A square problem's pairs and prices, which the solvers change in place."""

    columns: Tensor  # int32: each row's, or -1
    owners: Tensor  # int32: each column's, or -1
    paid: Tensor  # float64: the cost of each row's pair
    prices: Tensor


def empty_matching(size: int, device: torch.device) -> Matching:
    """Return one with no pairs, at prices of 0."""
    zeros = torch.zeros(size, dtype=torch.float64, device=device)
    nobody = zeros.new_full((size,), -1, dtype=torch.int32)
    return Matching(nobody, nobody.clone(), zeros, zeros.clone())


def auction_rounds(size: int) -> int:
    """Shortest paths take an auction's last bidders. Their time grows with the graph; a round's does not."""
    return max(_LEAST_ROUNDS, size // _ROWS_A_ROUND)


class GraphSolvers(Protocol):
    """A device's solvers for a square graph."""

    def bid(self, edges: Edges, matching: Matching, epsilon: float, radius: float, rounds: int, /) -> None:
        """Undo the pairs that are over ε from their row's best, and run up to so many rounds of an auction.

        A row gives up once its best offer has risen by ``radius``, where missing edges would matter.
        """

    def augment(self, edges: Edges, matching: Matching, /) -> None:
        """Match rows along shortest paths, while the graph has any. No pair ends further from its best."""
