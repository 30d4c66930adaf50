"""From weights to the flow solver's whole amounts, and from its flow back to a plan."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.status import Status
from .._flow import FACTOR, Amounts, Costs, solve_flows
from ._problem import Problem

UNITS = 2.0**60  # in a problem's mass
MOST_STRANDED = 1e-9  # of the mass: groups that forbidden pairs keep apart may differ by a rounding


class Solution(NamedTuple):
    """Of a flat batch. A failed problem has no mass, and the rest of it is NaN."""

    rows: Tensor  # [B, N + M]: the plan's entries, in no order. One of mass 0 may name any pair.
    columns: Tensor
    masses: Tensor
    f: Tensor  # [B, N], for the costs that are minimised; 0 at a weight of 0
    g: Tensor
    cost: Tensor  # [B]
    gap: Tensor
    status: Tensor


def _in_units(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Round shares up, so that none is lost. The largest of one side then makes the totals equal."""
    supplies, demands = (shares.mul(UNITS).ceil_().long() for shares in (a, b))
    surplus = supplies.sum(1, keepdim=True) - demands.sum(1, keepdim=True)
    supplies.scatter_add_(1, a.argmax(1, keepdim=True), (-surplus).clamp_(min=0))
    return supplies, demands.scatter_add_(1, b.argmax(1, keepdim=True), surplus.clamp_(min=0))


def solve_tall(costs: Costs, a: Tensor | None, b: Tensor | None, backend: str | None) -> Solution:
    """Solve a batch that has no more columns than rows."""
    batch, n, m = Problem(costs.first, costs.second, None, None).shape
    if a is None or b is None:
        mass = costs.first.new_ones(batch, dtype=torch.float64)
        supplies, demands = (
            mass.new_full((batch, size), other, dtype=torch.int64) for size, other in ((n, m), (m, n))
        )
        is_invalid, of_rows, of_columns = (
            mass < 0,
            *(mass.new_full((batch, size), 1 / (n * m)) for size in (n, m)),
        )
    else:
        mass = a.sum(1)
        is_invalid = ~((torch.minimum(a.amin(1), b.amin(1)) >= 0) & (mass < math.inf))
        a, b = (
            torch.where((w > 0) & ~is_invalid[:, None], (w / mass[:, None]).clamp_(min=1e-300), 0)
            for w in (a, b)
        )
        supplies, demands = _in_units(a, b)
        of_rows, of_columns = a / supplies.clamp(min=1), b / demands.clamp(min=1)
    flow = solve_flows(costs, Amounts(supplies, demands), backend)
    # A unit is worth the less of what its two ends make it, so that a tiny weight keeps its size.
    # What the other end misses counts in the gap.
    sent, taken = (
        of_rows.gather(1, flow.rows) * flow.amounts,
        of_columns.gather(1, flow.columns) * flow.amounts,
    )
    shares = torch.minimum(sent, taken)
    duals = torch.where(sent > taken, flow.levels.gather(1, flow.rows), flow.prices.gather(1, flow.columns))
    missed, paid = ((sent - taken) * duals).nan_to_num_(0).abs_().sum(1), shares * flow.paid
    flow = flow._replace(gap=flow.gap + missed, magnitude=paid.abs().sum(1))
    f = flow.levels.nan_to_num(posinf=0).masked_fill_(supplies == 0, 0) / FACTOR
    g = (0 - flow.prices).masked_fill_(demands == 0, 0) / FACTOR
    status = flow.status(is_invalid, flow.excess.double() > MOST_STRANDED * supplies.sum(1).double())
    cost, gap = paid.sum(1) / costs.factor * mass, flow.gap / FACTOR * mass
    return marked(Solution(flow.rows, flow.columns, shares * mass[:, None], f, g, cost, gap, status))


def marked(solution: Solution) -> Solution:
    """Blot out the failed problems."""
    rows, columns, masses, f, g, cost, gap, status = solution
    failed = status >= Status.INFEASIBLE
    f, g = (side.masked_fill(failed[:, None], math.nan) for side in (f, g))
    cost, gap = cost.masked_fill(failed, math.nan), gap.masked_fill(failed, math.inf)
    return Solution(rows, columns, masses.masked_fill(failed[:, None], 0), f, g, cost, gap, status)
