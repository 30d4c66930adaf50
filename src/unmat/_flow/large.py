"""Readies one large problem for edge generation: drops empty lines, merges copies, and puts both back."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._backend import backend_for
from .copies import find_copies
from .generation import Generation
from .passes import Passes
from .problem import Amounts, Costs
from .result import Flow
from .whole import fits_whole, solve_whole

_ALL = slice(None)


def solve_large(costs: Costs, amounts: Amounts, backend: str | None) -> Flow:
    """Solve a batch of one."""
    supplies, demands, spare, per_row = amounts
    n, m, device = supplies.shape[1], demands.shape[1], supplies.device
    rows, columns = (side[0].nonzero()[:, 0] for side in (supplies, demands))
    if costs.second is None:
        part = costs.of_lines(rows if len(rows) < n else _ALL, columns if len(columns) < m else _ALL)
    else:  # A pass keeps one pick of every 64th column, and on a grid those are neighbours.
        generator = torch.Generator(device).manual_seed(0)
        orders = [torch.randperm(len(side), generator=generator, device=device) for side in (rows, columns)]
        part = costs.of_lines(rows := rows[orders[0]], columns := columns[orders[1]])
    live = amounts._replace(supplies=supplies[:, rows], demands=demands[:, columns])
    if not len(rows) or (flow := _solve_merged(part, live, backend)) is None:
        gap = math.nan if len(rows) else 0  # A problem with no amounts stands in.
        rows, columns = rows.new_zeros(1), torch.arange(per_row, device=device)
        nothing = Amounts(0 * supplies[:, rows], 0 * demands[:, columns], None, per_row)
        flow = solve_whole(costs.of_lines(rows, columns), nothing, backend)
        flow.gap.fill_(gap)

    def placed(values: Tensor, places: Tensor, size: int, filler: float = 0) -> Tensor:
        return values.new_full((1, size), filler).index_copy_(1, places, values[:, : len(places)])

    places, size = torch.arange(flow.rows.shape[1], device=device), n + m + (spare is not None)
    if per_row > 1:
        places, size = rows[places // per_row] * per_row + places % per_row, n * per_row
    return flow._replace(
        rows=placed(pad(rows, (0, 1), value=n)[flow.rows], places, size),
        columns=placed(columns[flow.columns], places, size),
        amounts=placed(flow.amounts, places, size),
        paid=placed(flow.paid, places, size),
        levels=placed(flow.levels, rows, n, math.inf),
        prices=placed(flow.prices, columns, m),
    )


def _solve_merged(costs: Costs, amounts: Amounts, backend: str | None) -> Flow | None:
    """Return None for invalid costs. Unit edges could not be shared out among copies."""
    if costs.second is None or amounts.per_row > 1:
        return _solve(costs, amounts, backend)
    rows, columns = (
        find_copies(costs.first[0], amounts.supplies[0]),
        find_copies(costs.second[0], amounts.demands[0]),
    )
    if rows is not None:
        costs, amounts = (
            costs._replace(first=costs.first[:, rows.leaders]),
            amounts._replace(supplies=rows.totals()[None]),
        )
    if columns is not None:
        costs = costs._replace(second=costs.second[:, columns.leaders])  # type: ignore[index]
        amounts = amounts._replace(demands=columns.totals()[None])
    if (flow := _solve(costs, amounts, backend)) is None:
        return None
    if rows is not None:
        all_rows = rows if amounts.spare is None else rows.with_line(amounts.spare)
        entries, lines, sizes = all_rows.spread(flow.rows[0], flow.amounts[0])
        flow = flow.pieces(entries, sizes)._replace(rows=lines[None], levels=flow.levels[:, rows.of_lines])
    if columns is not None:
        entries, lines, sizes = columns.spread(flow.columns[0], flow.amounts[0])
        flow = flow.pieces(entries, sizes)._replace(
            columns=lines[None], prices=flow.prices[:, columns.of_lines]
        )
    return flow


def _solve(costs: Costs, amounts: Amounts, backend: str | None) -> Flow | None:
    supplies, demands, spare, per_row = amounts
    if (given := costs.of_one()) is None:
        return None
    if fits_whole(1, supplies.shape[1], demands.shape[1], supplies.device):
        return solve_whole(costs, amounts, backend)
    if spare is not None and spare.item():
        supplies = torch.cat([supplies, spare[:, None]], 1)
    chosen, has_spare_row = backend_for(backend, supplies.device), supplies is not amounts.supplies
    passes = Passes(given, chosen.edge_source(given, costs.factor), costs.factor, per_row, has_spare_row)
    return Generation(chosen, passes, supplies[0], demands[0]).solve()
