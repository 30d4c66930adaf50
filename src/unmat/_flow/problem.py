"""What the flow solver takes: costs, and the amounts to send."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.costs import PointCosts, whole_costs

# A power of two changes no digit, and leaves room for sums of costs as large as float64 allows.
FACTOR = 2.0**-32
MAX_SIDE = 1 << 24  # so that an edge's number fits in 32 bits


class Costs(NamedTuple):
    """Stored costs [B, N, M] and None, or points [B, N, D] and [B, M, D]."""

    first: Tensor
    second: Tensor | None
    metric: str
    factor: float  # what is minimised is this times a cost

    def turned(self) -> "Costs":
        """Return the transposes."""
        if self.second is None:
            return self._replace(first=self.first.mT)
        return self._replace(first=self.second, second=self.first)

    def take(self, some: slice) -> "Costs":
        """Return some of the batch."""
        return self._replace(
            first=self.first[some], second=None if self.second is None else self.second[some]
        )

    def of_lines(self, rows: Tensor | slice, columns: Tensor | slice) -> "Costs":
        """Return some rows and columns."""
        if self.second is None:
            return self._replace(first=self.first[:, rows][:, :, columns])
        return self._replace(first=self.first[:, rows], second=self.second[:, columns])

    def of_one(self) -> Tensor | PointCosts | None:
        """Return the first problem as a matrix of floats or as points, or None if it is invalid."""
        if self.second is None:
            matrix = self.first[0] if self.first.is_floating_point() else self.first[0].double()
            return matrix if (matrix.amin() if self.factor > 0 else -matrix.amax()) > -math.inf else None
        points = PointCosts.from_vectors(self.first, self.second, self.metric)
        return points if 4 * (points.x_norms.max() + points.y_norms.max()) < math.inf else None

    def whole(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the scaled float64 matrices, with inf outside the masks."""
        first, second, metric, factor = self
        costs = first.double() if second is None else whole_costs(first, second, metric, rows, columns)
        scaled = torch.mul(costs, factor, out=costs.new_empty(costs.shape))
        return scaled.masked_fill_(~(rows[:, :, None] & columns[:, None]), math.inf)


def check_sides(n: int, m: int) -> None:
    """Refuse a problem that is too large."""
    if n > MAX_SIDE or m > MAX_SIDE:
        raise ValueError(f"An exact plan can have at most {MAX_SIDE:,} rows and columns; got {n:,} × {m:,}.")


class Amounts(NamedTuple):
    """What is to be sent. A line of amount 0 takes no part."""

    supplies: Tensor  # int64 [B, N]
    demands: Tensor  # int64 [B, M], with the same total unless some is ``spare``
    spare: Tensor | None = None  # [B]: the demand that stays unmet, as the supply of one more row
    per_row: int = 1  # If over 1, it is every row's supply, and an edge carries at most 1.

    def take(self, some: slice) -> "Amounts":
        """Return some of the batch."""
        spare = None if self.spare is None else self.spare[some]
        return Amounts(self.supplies[some], self.demands[some], spare, self.per_row)
