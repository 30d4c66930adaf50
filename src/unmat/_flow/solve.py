"""Solves a batch: small problems whole and together, and large ones by edge generation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.costs import TILE_ELEMENTS, PointCosts, whole_costs
from .._runtime import choose_implementation
from . import reference
from ._backend import backend_for
from .generation import Generation
from .network import Network, first_forest
from .passes import Passes
from .result import PIVOTS_A_NODE, Flow, flow_of, magnitude_of

# A power of two changes no digit, and leaves room for sums of costs as large as float64 allows.
FACTOR = 2.0**-32
# With more pairs, edge generation is quicker. On a GPU, a batch's whole problems run side by side.
MAX_WHOLE_COSTS, WHOLE_COSTS_A_PROBLEM = 1 << 22, 1 << 16
MAX_SIDE = 1 << 24  # so that an edge's number fits in 32 bits
COLD_REACH = 1024  # times the rows' best costs. With no prices to start from, flow has to go far.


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


def fits_whole(batch: int, n: int, m: int, device: torch.device) -> bool:
    """Say whether the simplex takes all the pairs, which on a GPU is one launch and no wait."""
    return n * m <= min(
        MAX_WHOLE_COSTS, math.inf if device.type == "cpu" else (batch + 3) * WHOLE_COSTS_A_PROBLEM
    )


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


def solve_flows(costs: Costs, amounts: Amounts, backend: str | None) -> Flow:
    """Send the amounts at the least cost. No size is 0."""
    (batch, n), m, device = amounts.supplies.shape, amounts.demands.shape[1], costs.first.device
    is_whole = choose_implementation(backend, device) == "reference" or fits_whole(batch, n, m, device)
    at_once = TILE_ELEMENTS // 8 if device.type == "cpu" else 4 * TILE_ELEMENTS
    step, solve = (max(1, at_once // (n * m)), _solve_whole) if is_whole else (1, _solve_large)
    parts = (slice(first, first + step) for first in range(0, batch, step))
    pieces = [solve(costs.take(some), amounts.take(some), backend) for some in parts]
    return pieces[0] if len(pieces) == 1 else Flow(*map(torch.cat, zip(*pieces, strict=True)))


def _least(offers: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return offers.min(2, keepdim=True) if count == 1 else offers.topk(count, largest=False)


def _solve_whole(costs: Costs, amounts: Amounts, backend: str | None) -> Flow:
    supplies, demands, spare, per_row = amounts
    matrix, unit_rows = costs.whole(supplies > 0, demands > 0), supplies.shape[1] * (per_row > 1)
    is_valid = matrix.amin((1, 2)) > -math.inf
    matrix.nan_to_num_(math.inf, math.inf, math.inf)
    if spare is not None:
        free = matrix.new_zeros(demands.shape).masked_fill_((spare[:, None] == 0) | (demands == 0), math.inf)
        matrix, supplies = torch.cat([matrix, free[:, None]], 1), torch.cat([supplies, spare[:, None]], 1)
    (_, n, m), chosen = matrix.shape, _least(matrix, per_row)[1]
    network = Network(n, m, matrix.flatten(1), None, None, demands.contiguous(), unit_rows)
    chosen += torch.arange(0, n * m, m, device=matrix.device)[:, None]
    forest = first_forest(network, chosen, supplies, matrix.new_zeros(demands.shape))
    is_reference = choose_implementation(backend, matrix.device) == "reference"
    optimise = reference.optimise if is_reference else backend_for(backend, matrix.device).optimise
    reaches = COLD_REACH * magnitude_of(network, forest)
    is_optimal = optimise(network, forest, reaches, PIVOTS_A_NODE * (n + m))
    flow = flow_of(network, forest, _least(matrix + forest.potentials[:, None, n:], per_row)[0], is_optimal)
    return flow._replace(gap=flow.gap.masked_fill(~is_valid, math.nan))


def _solve_large(costs: Costs, amounts: Amounts, backend: str | None) -> Flow:
    """Solve for the lines that take part, and put the others back."""
    supplies, demands, spare, per_row = amounts
    n, m, device = supplies.shape[1], demands.shape[1], supplies.device
    rows, columns = (side[0].nonzero()[:, 0] for side in (supplies, demands))
    lines: list[Tensor | slice] = [
        rows if len(rows) < n else slice(None),
        columns if len(columns) < m else slice(None),
    ]
    if (
        costs.second is not None
    ):  # A pass keeps one pick of every 64th column, which on a grid are neighbours.
        generator = torch.Generator(device).manual_seed(0)
        rows, columns = (
            side[torch.randperm(len(side), generator=generator, device=device)] for side in (rows, columns)
        )
        lines = [rows, columns]
    part, live = (
        costs.of_lines(*lines),
        amounts._replace(supplies=supplies[:, rows], demands=demands[:, columns]),
    )
    if not len(rows) or (given := part.of_one()) is None:  # A problem with no amounts stands in.
        is_valid, rows = not len(rows), rows.new_zeros(1)
        columns = torch.arange(per_row, device=device)
        nothing = Amounts(0 * supplies[:, rows], 0 * demands[:, columns], None, per_row)
        flow = _solve_whole(costs.of_lines(rows, columns), nothing, backend)
        flow.gap.fill_(0 if is_valid else math.nan)
    elif fits_whole(1, len(rows), len(columns), device):
        flow = _solve_whole(part, live, backend)
    else:
        flow = _generate_edges(given, costs.factor, live, backend)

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


def _generate_edges(given: Tensor | PointCosts, factor: float, amounts: Amounts, backend: str | None) -> Flow:
    supplies, demands, spare, per_row = amounts
    if spare is not None and spare.item():
        supplies = torch.cat([supplies, spare[:, None]], 1)
    chosen, has_spare_row = backend_for(backend, supplies.device), supplies is not amounts.supplies
    passes = Passes(given, chosen.edge_source(given, factor), factor, per_row, has_spare_row)
    return Generation(chosen, passes, supplies[0], demands[0]).solve()
