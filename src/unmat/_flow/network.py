"""A transport problem as a network, and the spanning forest that the network simplex method keeps.

Nodes are numbered rows first. Every edge leads from a row to a column, and amounts are whole numbers.
A row's potential is its level and a column's is its price: an edge is tight if cost + price = level.

Push-relabel would take several times as many barriers on real weights, and leave cycles in the plan.
"""

from typing import NamedTuple

import torch
from torch import Tensor

ROUNDING = 2.0**-44  # of an edge's two potentials: a smaller gain is no reason to pivot
DUST_BITS = 38  # A column that lacks at most its demand, shifted right by these, lacks only a rounding.
COLD_REACH = 1024  # times the rows' best costs. With no prices to start from, flow has to go far.


class Network(NamedTuple):
    """A batch of N × M problems on the same edges."""

    n: int
    m: int
    costs: Tensor  # float64 [B, E]; inf forbids an edge
    rows: Tensor | None  # int32 [E], or None for all pairs, row by row
    columns: Tensor | None
    demands: Tensor  # int64 [B, M]
    unit_rows: int  # An edge of the first so many rows carries at most 1.
    least_gain: float = 0.0  # that is worth a pivot, on top of the rounding

    def ends(self, edges: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows and the columns of edges."""
        if self.rows is None or self.columns is None:
            return edges // self.m, edges % self.m
        return self.rows[edges], self.columns[edges]


class Forest(NamedTuple):
    """A basis: tight edges with no cycle, which carry all of the flow but that on ``full`` edges.

    A root keeps what its tree has in excess, or lacks. No edge to a parent is blocked downwards, so a
    row sends some flow up and a column may take none. Such a basis cannot cycle (Cunningham 1976).
    """

    parents: Tensor  # int32 [B, N + M]; -1 for a root
    edges: Tensor  # int32: each node's edge to its parent
    flows: Tensor  # int64: up that edge; for a root, its excess
    potentials: Tensor  # float64. Only the roots' need to be given.
    full: Tensor  # bool [B, E]: a unit edge that carries 1 outside the forest; [B, 0] if there are none

    def excess(self) -> Tensor:
        """Return the amount [B] that has found no column."""
        return torch.where(self.parents < 0, self.flows, 0).clamp_(min=0).sum(1)

    def amounts(self) -> Tensor:
        """Return what each node's edge carries."""
        return torch.where(self.parents < 0, 0, self.flows.abs())

    def carried(self) -> Tensor:
        """Return which edges carry any flow, in a network with unit edges."""
        counts = self.full.to(torch.int32)
        return counts.scatter_add_(1, self.edges.long(), (self.amounts() > 0).int()) > 0


def first_forest(network: Network, chosen: Tensor, supplies: Tensor, prices: Tensor) -> Forest:
    """Send each row's supply along its ``chosen`` edges [B, N, K], and make it a leaf on the last of them.

    Only a unit row uses more than that one. The columns are the roots.
    """
    (batch, n, count), unit_rows, demands = chosen.shape, network.unit_rows, network.demands
    columns = network.ends(chosen)[1].long()
    amounts = supplies.new_zeros(batch, n, count)
    amounts[:, :, -1] = supplies
    if unit_rows:
        amounts[:, :unit_rows] = supplies[:, :unit_rows, None].clamp(max=1)
    amounts.masked_fill_(network.costs.gather(1, chosen.flatten(1)).view_as(chosen) == torch.inf, 0)
    is_leaf = amounts[:, :, -1] > 0
    amounts *= is_leaf[:, :, None]
    full = chosen.new_zeros(batch, network.costs.shape[1] * (unit_rows > 0), dtype=torch.bool)
    if unit_rows:
        full.scatter_(1, chosen[:, :unit_rows, :-1].flatten(1), amounts[:, :unit_rows, :-1].flatten(1) > 0)
    excess = (-demands).scatter_add_(1, columns.flatten(1), amounts.flatten(1))
    nothing = torch.zeros_like(demands)
    return Forest(
        torch.cat([torch.where(is_leaf, columns[:, :, -1] + n, -1), nothing - 1], 1).int(),
        torch.cat([chosen[:, :, -1], nothing], 1).int(),
        torch.cat([torch.where(is_leaf, amounts[:, :, -1], supplies), excess], 1),
        torch.cat([prices.new_zeros(batch, n), prices], 1),
        full,
    )
