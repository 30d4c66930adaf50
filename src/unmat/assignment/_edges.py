"""A sparse graph of candidate pairs, and what edge generation asks of a backend."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

PICKS = 16  # the edges that each row, and each column, adds to a graph
MAX_NOISE = 24  # in temperatures


class Edges(NamedTuple):
    """Distinct pairs, sorted by row. Every row has at least one."""

    starts: Tensor  # int64 [N + 1]: where each row's begin
    rows: Tensor  # int32 [E]
    columns: Tensor
    costs: Tensor  # float64 [E]

    def least_offers(self, prices: Tensor) -> Tensor:
        """Return each row's least cost plus price."""
        offers = prices.index_select(0, self.columns).add_(self.costs)
        return torch.segment_reduce(offers, "min", offsets=self.starts, unsafe=True)


class Matching(NamedTuple):
    """A square problem's pairs and prices, which the solvers change in place."""

    columns: Tensor  # int32: each row's, or -1
    owners: Tensor  # int32: each column's, or -1
    paid: Tensor  # float64: the cost of each row's pair
    prices: Tensor


class EdgeBackend(Protocol):
    """One problem's scaled costs, before any limit, and the solvers for graphs of them."""

    def pick(self, turned: bool, prices: Tensor, temperature: float, seed: int, exactly: bool, /) -> Tensor:
        """Return ``PICKS`` columns for each row (rows for each column, if ``turned``) of low cost plus price.

        They are drawn about as exp(-offer / temperature), by Gumbel noise, and may repeat. If ``exactly``,
        one is certain to be within ``MAX_NOISE`` temperatures of the best.
        """

    def costs(self, rows: Tensor, columns: Tensor, /) -> Tensor:
        """Return the float64 costs of pairs, which are int32 [E]."""

    def bid(self, edges: Edges, matching: Matching, epsilon: float, radius: float, rounds: int, /) -> None:
        """Undo the pairs that are over ε from their row's best, and run up to so many rounds of an auction.

        A row gives up once its best offer has risen by ``radius``, where missing edges would matter.
        """

    def augment(self, edges: Edges, matching: Matching, /) -> None:
        """Match rows along shortest paths, while the graph has any. No pair ends further from its best."""
