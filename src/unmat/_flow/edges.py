"""A sparse graph of candidate pairs, and where edge generation gets them from."""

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


class EdgeSource(Protocol):
    """One problem's scaled costs."""

    def pick(self, turned: bool, prices: Tensor, temperature: float, seed: int, exactly: bool, /) -> Tensor:
        """Return ``PICKS`` columns for each row (rows for each column, if ``turned``) of low cost plus price.

        They are drawn about as exp(-offer / temperature), by Gumbel noise, and may repeat. If ``exactly``,
        one is certain to be within ``MAX_NOISE`` temperatures of the best.
        """

    def costs(self, rows: Tensor, columns: Tensor, /) -> Tensor:
        """Return the float64 costs of pairs, which are int32 [E]."""
