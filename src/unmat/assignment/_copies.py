"""Copies of a vector as one row with a larger supply, which a pivot then moves all at once."""

from typing import NamedTuple

import torch
from torch import Tensor

_FEWEST = 0.02  # of the rows: merging fewer does not pay


class Copies(NamedTuple):
    """Of one problem's vectors."""

    vectors: Tensor  # [1, G, D]: one of each group
    counts: Tensor  # [1, G]: its rows that take part
    rows: Tensor  # those, group by group

    def spread(self, groups: Tensor, columns: Tensor, amounts: Tensor, size: int) -> Tensor:
        """Return the column of each of ``size`` rows, or -1, from the groups' entries."""
        order = groups.argsort(stable=True)  # The spare row comes last.
        dealt = columns[order].repeat_interleave((amounts * (groups < self.counts.shape[1]))[order])
        return columns.new_full((size,), -1).index_copy_(0, self.rows[: len(dealt)], dealt)


def find_copies(vectors: Tensor, is_live: Tensor) -> Copies | None:
    """Group equal rows of [N, D], or return None if few are. A hash that collides only splits a group."""
    mixture = torch.arange(2, vectors.shape[1] + 2, dtype=torch.float32, device=vectors.device).log_()
    order = (vectors * mixture).sum(1).argsort(stable=True)
    ordered, is_live = vectors[order], is_live[order]
    is_first = torch.cat([is_live.new_ones(1), (ordered[1:] != ordered[:-1]).any(1)])
    if (count := int(is_first.sum())) > (1 - _FEWEST) * len(order):
        return None
    counts = order.new_zeros(count).index_add_(0, is_first.cumsum(0) - 1, is_live.long())
    return Copies(ordered[is_first][None], counts[None], order[is_live])
