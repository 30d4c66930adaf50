"""Copies of a point as one line with their summed amount, which a pivot then moves all at once."""

from typing import NamedTuple

import torch
from torch import Tensor

_FEWEST = 0.02  # of the points: merging fewer does not pay


class Groups(NamedTuple):
    """One side's lines, grouped."""

    leaders: Tensor  # a line of each group
    of_lines: Tensor  # each line's group
    amounts: Tensor  # each line's

    def totals(self) -> Tensor:
        """Return each group's amount."""
        return torch.zeros_like(self.leaders).index_add_(0, self.of_lines, self.amounts)

    def with_line(self, amount: Tensor) -> "Groups":
        """Add a line that is a group by itself."""
        leader, group = (torch.full_like(amount, len(numbers)) for numbers in (self.of_lines, self.leaders))
        return Groups(*map(torch.cat, zip(self, (leader, group, amount), strict=True)))

    def spread(self, groups: Tensor, amounts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Deal a plan's entries to their groups' lines. Returns each piece's entry, line and amount.

        Entries and lines are laid end to end, and cut wherever either ends, so a forest stays one.
        """
        lines, (groups, entries), totals = (
            self.of_lines.argsort(stable=True),
            groups.sort(stable=True),
            self.totals(),
        )
        line_stops, group_stops, amounts = (
            self.amounts[lines].cumsum(0),
            totals.cumsum(0)[groups],
            amounts[entries],
        )
        starts = amounts.cumsum(0) - amounts
        # A group's entries can differ from its total by dust, so each group starts afresh.
        starts += group_stops - totals[groups] - starts[torch.searchsorted(groups, groups)]
        stops = torch.minimum(starts + amounts, group_stops)
        first, last = (torch.searchsorted(line_stops, ends, right=True) for ends in (starts, stops - 1))
        counts = (last + 1 - first) * (stops > starts)
        pieces = torch.repeat_interleave(counts)
        places = (first + counts - counts.cumsum(0))[pieces] + torch.arange(len(pieces), device=pieces.device)
        lines, line_stops = lines[places], line_stops[places]
        sizes = stops[pieces].minimum(line_stops) - starts[pieces].maximum(line_stops - self.amounts[lines])
        return entries[pieces], lines, sizes


def find_copies(points: Tensor, amounts: Tensor) -> Groups | None:
    """Group equal rows of [N, D], or return None if few are. A hash that collides only splits a group."""
    mixture = torch.rand(points.shape[1], generator=torch.Generator().manual_seed(0)).to(points.device)
    order = (points * mixture).sum(1, dtype=torch.float64).argsort(stable=True)
    ordered = points[order]
    is_first = torch.nn.functional.pad((ordered[1:] != ordered[:-1]).any(1), (1, 0), value=True)
    if int(is_first.sum()) > (1 - _FEWEST) * len(order):
        return None
    leaders = torch.empty_like(order).index_copy_(0, order, order[is_first][is_first.cumsum(0) - 1])
    leaders, of_lines = leaders.unique(return_inverse=True)
    return Groups(leaders, of_lines, amounts)
