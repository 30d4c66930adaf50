"""Exact transport's operators. They turn weights into whole amounts for the flow solver, and back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.status import Status
from .._flow import FACTOR, Amounts, Costs, solve_flows
from .._runtime import define_op, without_autocast
from ._c_transform import c_transform
from ._ops import coupling_for
from ._problem import COLUMNS, ROWS, Problem, Settings

_UNITS = 2.0**60  # in a problem's mass
_MOST_STRANDED = 1e-9  # of the mass: groups that forbidden pairs keep apart may differ by a rounding
_PROBLEM = "Tensor first, Tensor? second, Tensor? a, Tensor? b"
_OPTIONS = "str metric, bool maximize, str? backend"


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


def exact_settings(metric: str, maximize: bool, backend: str | None) -> Settings:
    """Return dual ascent's. Its c-transforms are the hard minima that an exact plan has, at any ε."""
    return Settings(True, metric, maximize, (1.0,), 1, None, None, backend)


def _blank(first: Tensor, second: Tensor | None, *_: object) -> tuple[Tensor, ...]:
    batch, n, m = Problem(first, second, None, None).shape
    shapes = *[[n + m]] * 3, [n], [m], [], [], []
    dtypes = torch.int64, torch.int64, *[torch.float64] * 5, torch.int64
    return tuple(
        first.new_zeros([batch, *shape], dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)
    )


def _in_units(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Round shares up, so that none is lost. The largest of one side then makes the totals equal."""
    supplies, demands = (shares.mul(_UNITS).ceil_().long() for shares in (a, b))
    surplus = supplies.sum(1, keepdim=True) - demands.sum(1, keepdim=True)
    supplies.scatter_add_(1, a.argmax(1, keepdim=True), (-surplus).clamp_(min=0))
    return supplies, demands.scatter_add_(1, b.argmax(1, keepdim=True), surplus.clamp_(min=0))


@define_op(f"_transport_exact({_PROBLEM}, {_OPTIONS}) -> ({', '.join(['Tensor'] * 8)})", _blank)
def solve_op(
    first: Tensor, second: Tensor | None, a: Tensor | None, b: Tensor | None, metric: str, maximize: bool,
    backend: str | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    problem = Problem(first, second, a, b)
    if 0 in problem.shape:
        blank = Solution(*_blank(first, second))
        if a is None or b is None:
            return tuple(blank)
        return _marked(blank._replace(status=(torch.cat([a, b], 1) != 0).any(1) * int(Status.INVALID)))
    costs = Costs(first, second, metric, -FACTOR if maximize else FACTOR)
    with without_autocast(first.device):
        if problem.shape[1] >= problem.shape[2]:
            return _marked(_solve_tall(costs, a, b, backend))
        # The solver's rows start as leaves, each of which saves it a pivot.
        found = _solve_tall(costs.turned(), b, a, backend)
        return _marked(found._replace(rows=found.columns, columns=found.rows, f=found.g, g=found.f))


def _solve_tall(costs: Costs, a: Tensor | None, b: Tensor | None, backend: str | None) -> Solution:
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
    status = flow.status(is_invalid, flow.excess.double() > _MOST_STRANDED * supplies.sum(1).double())
    cost, gap = paid.sum(1) / costs.factor * mass, flow.gap / FACTOR * mass
    return Solution(flow.rows, flow.columns, shares * mass[:, None], f, g, cost, gap, status)


def _marked(solution: Solution) -> tuple[Tensor, ...]:
    rows, columns, masses, f, g, cost, gap, status = solution
    failed = status >= Status.INFEASIBLE
    f, g = (side.masked_fill(failed[:, None], math.nan) for side in (f, g))
    cost, gap = cost.masked_fill(failed, math.nan), gap.masked_fill(failed, math.inf)
    return rows, columns, masses.masked_fill(failed[:, None], 0), f, g, cost, gap, status


def _fake_limits(*arguments: Tensor) -> Tensor:
    return arguments[4].new_empty(len(arguments[4]), arguments[4].shape[1] + arguments[5].shape[1])


@define_op(
    f"_transport_exact_limits({_PROBLEM}, Tensor f, Tensor g, bool jointly, {_OPTIONS}) -> Tensor",
    _fake_limits,
)
def limits_op(
    first: Tensor, second: Tensor | None, a: Tensor, b: Tensor, f: Tensor, g: Tensor, jointly: bool,
    metric: str, maximize: bool, backend: str | None,
) -> Tensor:  # fmt: skip
    """Return f and g side by side, where a line of weight 0 has what its first mass would cost, or else 0.

    ``jointly``, such columns also allow for such rows, so that no pair's cost is below its duals.
    """
    settings = exact_settings(metric, maximize, backend)

    def minima(side: int, row_weights: Tensor, others: Tensor) -> Tensor:
        problem, packed = Problem(first, second, row_weights, b), pad(torch.cat([f, g], 1), (0, 2))
        coupling = coupling_for(problem, packed, settings, "plan")
        return c_transform(coupling, side, (a if side == ROWS else b) == 0, others).minima

    if not a.numel() or not b.numel():
        return torch.cat([f, g], 1)
    with without_autocast(first.device):
        f = torch.where(a == 0, minima(ROWS, a, g), f)
        of_columns = minima(COLUMNS, a, f.nan_to_num(0, 0, 0))
        if jointly:
            of_columns = of_columns.fmin(minima(COLUMNS, f.isfinite().double(), f.nan_to_num(0, 0, 0)))
    both, is_empty = torch.cat([f, torch.where(b == 0, of_columns, g)], 1), torch.cat([a, b], 1) == 0
    return both.masked_fill_(is_empty & ~both.isfinite(), 0)
