"""``allocate``'s registered operator: from capacities to the flow solver's amounts, and back to columns."""

import math
from typing import Any

import torch
from torch import Tensor

from .._core.status import Status
from .._flow import FACTOR, Amounts, Costs, solve_flows
from .._runtime import define_op, without_autocast


def _blank(
    first: Tensor, _: object, capacities: Tensor, rows: Tensor, metric: str, per_row: int, *__: object
) -> Any:
    total = capacities.new_zeros(len(rows), dtype=torch.float64)
    return (
        capacities.new_full((*rows.shape, per_row), -1),
        total,
        total.clone(),
        capacities.new_zeros(len(rows)),
    )


@define_op(
    "_assignment_allocate(Tensor first, Tensor? second, Tensor capacities, Tensor rows, str metric, "
    "int per_row, bool maximize, str? backend) -> (Tensor, Tensor, Tensor, Tensor)",
    _blank,
)
def allocate_op(
    first: Tensor, second: Tensor | None, capacities: Tensor, rows: Tensor, metric: str, per_row: int,
    maximize: bool, backend: str | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    columns, total, gap, status = _blank(first, second, capacities, rows, metric, per_row)
    (batch, n), counts, is_invalid = rows.shape, rows.sum(1), (capacities < 0).any(1)
    demands = torch.minimum(capacities, counts[:, None]).clamp_(min=0)
    spare = demands.sum(1) - per_row * counts
    is_short = spare < 0
    if batch and n and per_row <= capacities.shape[1]:
        is_open = ~(is_short | is_invalid)
        amounts = Amounts(
            per_row * (rows & is_open[:, None]), demands * is_open[:, None], spare * is_open, per_row
        )
        costs = Costs(first, second, metric, -FACTOR if maximize else FACTOR)
        with without_autocast(first.device):
            flow = solve_flows(costs, amounts, backend)
        found = torch.where(flow.amounts > 0, flow.columns, -1)
        if per_row == 1:  # Its last row is the spare one.
            found = found.new_full((batch, n + 1), -1).scatter_reduce_(1, flow.rows, found, "amax")[:, :n]
        columns.copy_(found.view_as(columns) if per_row == 1 else found.view_as(columns).sort().values)
        total, gap = flow.paid.sum(1) / costs.factor, flow.gap / FACTOR * demands.sum(1)
        status = flow.status(is_invalid, is_short | (flow.excess > 0))
    else:
        status.masked_fill_(is_short, Status.INFEASIBLE).masked_fill_(is_invalid, Status.INVALID)
    failed = status >= Status.INFEASIBLE
    columns.masked_fill_(failed[:, None, None], -1)
    return columns, total.masked_fill(failed, 0), gap.masked_fill(failed, math.inf), status
