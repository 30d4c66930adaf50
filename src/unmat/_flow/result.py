"""An optimal forest as a list of pairs, with the proof that it is optimal."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.status import Status
from .network import Forest, Network

# Of the paid costs' magnitude: the gap that a solve aims for, and the most that it calls optimal
NEGLIGIBLE, ACCEPTABLE = 2.0**-30, 2.0**-27
PIVOTS_A_NODE = 1000  # Only a cycle of rounding errors could take so many. A solve takes a few.


class Flow(NamedTuple):
    """A batch of solutions, in scaled costs and whole amounts."""

    # [B, K]: a place for each node, of which the roots' are empty; or the unit rows' pairs, row by row
    rows: Tensor
    columns: Tensor
    amounts: Tensor
    paid: Tensor  # the pairs' costs; 0 in an empty place
    levels: Tensor  # [B, N]: each row's least cost plus price, or inf
    prices: Tensor
    gap: Tensor  # [B]: how far the mean cost of a unit can be above the optimum. NaN for invalid costs.
    magnitude: Tensor  # the mean of the costs' magnitudes
    excess: Tensor  # the amount that no allowed pair could take

    def pieces(self, entries: Tensor, amounts: Tensor) -> "Flow":
        """Return one problem's flow with these entries, which may repeat, and new amounts for them."""
        rows, columns, paid = (part[:, entries] for part in (self.rows, self.columns, self.paid))
        return self._replace(rows=rows, columns=columns, amounts=amounts[None], paid=paid)

    def status(self, is_invalid: Tensor, is_infeasible: Tensor) -> Tensor:
        """Return each problem's ``Status``, given the caller's own findings."""
        is_proved = (self.gap <= ACCEPTABLE * self.magnitude) | (self.magnitude == 0) & (self.gap < math.inf)
        status = (~is_proved).long().masked_fill_(is_infeasible, Status.INFEASIBLE)
        return status.masked_fill_(is_invalid | self.gap.isnan(), Status.INVALID)


def _pairs(network: Network, prices: Tensor, edges: Tensor, amounts: Tensor) -> tuple[Tensor, ...]:
    """Return the edges' rows, columns, costs and offers."""
    rows, columns = (side.long() for side in network.ends(edges))
    paid = network.costs.gather(1, edges).masked_fill_(amounts == 0, 0)
    return rows, columns, paid, paid + prices.gather(1, columns)


def _shares(network: Network, amounts: Tensor) -> Tensor:
    return amounts.double() / network.demands.sum(1, keepdim=True).clamp_(min=1)


def magnitude_of(network: Network, forest: Forest) -> Tensor:
    """Return the mean magnitude [B] of the costs that a unit pays."""
    amounts = forest.amounts()
    paid = network.costs.gather(1, forest.edges.long()).masked_fill_(amounts == 0, 0)
    magnitude = (paid.abs_() * _shares(network, amounts)).sum(1)
    if network.unit_rows:
        magnitude += torch.where(forest.full, network.costs.abs() * _shares(network, forest.full), 0).sum(1)
    return magnitude


def _unit_edges(forest: Forest, is_live: Tensor, per_row: int) -> tuple[Tensor, Tensor]:
    """Return each unit row's edges in turn, and their amounts."""
    carried = forest.carried()
    places = (is_live.cumsum(1) - 1).clamp_(min=0)[:, :, None] * per_row + torch.arange(
        per_row, device=carried.device
    )
    edges = carried.byte().argsort(descending=True, stable=True).gather(1, places.flatten(1))
    return edges, (carried.gather(1, edges).view_as(places) & is_live[:, :, None]).flatten(1).long()


def flow_of(network: Network, forest: Forest, best: Tensor, is_optimal: Tensor) -> Flow:
    """``best`` [B, N, per_row] bounds each row's least offers from below, in order."""
    prices, amounts, unit_rows = forest.potentials[:, network.n :], forest.amounts(), network.unit_rows
    rows, columns, paid, offers = _pairs(network, prices, forest.edges.long(), amounts)
    above = (offers - best[:, :, 0].gather(1, rows)).clamp_(min=0) * _shares(network, amounts)
    gap = torch.where((amounts > 0) & (rows >= unit_rows), above, 0).sum(1)
    if unit_rows:
        least = best[:, :unit_rows]
        edges, amounts = _unit_edges(forest, least[:, :, -1] < math.inf, best.shape[2])
        rows, columns, paid, offers = _pairs(network, prices, edges, amounts)
        above = (offers.view_as(least).sort().values - least).clamp_(min=0).flatten(1)
        gap += (above * _shares(network, amounts)).sum(1)
    # What the prices' own rounding could hide, and what the roots' dust would cost
    gap += 2.0**-52 * (prices.abs() * _shares(network, network.demands)).sum(1)
    gap += torch.where(forest.parents < 0, _shares(network, forest.flows) * forest.potentials, 0).sum(1).abs()
    gap = torch.where(is_optimal, gap.nan_to_num(math.inf, math.inf), math.inf)
    magnitude, excess = (paid.abs() * _shares(network, amounts)).sum(1), forest.excess() * is_optimal
    return Flow(rows, columns, amounts, paid, best[:, :, 0], prices, gap, magnitude, excess)
