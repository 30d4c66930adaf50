"""Matching on a sparse tensor.

The solvers want a square graph that can be matched in full. Any other is joined to its own transpose, with
a free edge from each line that may stay unmatched to its twin (Ramshaw and Tarjan 2012).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._flow.edges import Edges
from .._runtime import choose_implementation
from ._backend import graph_solvers_for
from ._epsilon_scaling import Goal, match_in_full
from ._matching import GraphSolvers
from ._ops import solve_op
from ._problem import NEGLIGIBLE, Masks, Scaling, blank_result, failure
from ._result import Assignment, Status

MAX_EDGES = 1 << 29  # so that those of the joined graph have 32-bit numbers


class Graph(NamedTuple):
    """Distinct pairs of an N × M problem, sorted by row and then by column."""

    rows: Tensor
    columns: Tensor
    costs: Tensor
    n: int
    m: int

    def take(self, wanted: Tensor) -> "Graph":
        """Return some of its edges."""
        return Graph(self.rows[wanted], self.columns[wanted], self.costs[wanted], self.n, self.m)


def checked_graph(name: str, graph: Tensor) -> Graph:
    """Read a sparse tensor, adding up its duplicates. The costs keep their link to autograd."""
    if graph.dim() != 2 or graph.dense_dim() or graph.is_complex():
        raise TypeError(
            f"A sparse {name} must be one real matrix [N, M]; "
            f"got {graph.dtype} of shape {tuple(graph.shape)}."
        )
    if not graph.is_sparse:  # Nothing checks that a compressed tensor has no duplicates.
        graph = graph.to_sparse_coo().coalesce()
        graph = torch.sparse_coo_tensor(
            graph.indices(), graph.values(), graph.shape, device=graph.device, check_invariants=False
        )
    graph = graph.coalesce()
    (rows, columns), (n, m) = graph.indices(), graph.shape
    if len(rows) > MAX_EDGES:
        raise ValueError(f"A sparse {name} can have at most {MAX_EDGES:,} entries; got {len(rows):,}.")
    if ((rows < 0) | (rows >= n) | (columns < 0) | (columns >= m)).any():
        raise ValueError(f"{name} has an index outside its shape, {(n, m)}.")
    return Graph(rows, columns, graph.values(), n, m)


def solve_graph(
    graph: Graph, row_mask: Tensor | None, col_mask: Tensor | None, maximize: bool, limit: float | None,
    tolerance: float, backend: str | None,
) -> Tensor:  # fmt: skip
    """Return the packed result. The masks are [1, N] and [1, M]."""
    (_, _, given, n, m), device = graph, graph.costs.device
    scaling = Scaling.of(
        torch.float64 if given.is_floating_point() else given.dtype, n, m, maximize, limit, tolerance
    )
    rows, columns = _lines((row_mask, col_mask), n, m, device)
    graph = graph._replace(costs=given.detach().double() * scaling.factor)
    graph = graph.take(rows[graph.rows] & columns[graph.columns])
    if not ((graph.costs > -math.inf) & (graph.costs.abs() <= scaling.magnitude)).all():
        return failure(Status.INVALID, n, m, device)._packed
    if choose_implementation(backend, device) == "reference":
        dense = graph.costs.new_full((1, n, m), math.inf)
        dense[0, graph.rows, graph.columns] = graph.costs
        return solve_op(dense / scaling.factor, row_mask, col_mask, maximize, limit, tolerance, backend)
    graph, counts = graph.take(graph.costs < scaling.limit), (int(rows.sum()), int(columns.sum()))
    is_whole = [limit is None and count == min(counts) for count in counts]
    return _match(graph, counts, is_whole, scaling, graph_solvers_for(backend, device))._packed


def _lines(masks: Masks, n: int, m: int, device: torch.device) -> list[Tensor]:
    every = (torch.ones(size, dtype=torch.bool, device=device) for size in (n, m))
    return [all_of if mask is None else mask[0] for mask, all_of in zip(masks, every, strict=True)]


def _match(
    graph: Graph, counts: tuple[int, int], is_whole: list[bool], scaling: Scaling, solvers: GraphSolvers
) -> Assignment:
    """Of each side, ``counts`` has the lines that take part, and ``is_whole`` whether all must match."""
    device = graph.costs.device
    (row_ids, rows), (column_ids, columns) = (side.unique(return_inverse=True) for side in graph[:2])
    n, m, result = len(row_ids), len(column_ids), blank_result(1, graph.n, graph.m, device)
    if any(is_whole) and min(n, m) < min(counts):
        return failure(Status.INFEASIBLE, graph.n, graph.m, device)
    if not n:
        return result
    costs = graph.costs - scaling.limit if scaling.limit < math.inf else graph.costs
    is_square = all(is_whole)
    # What a line that must be matched pays at least makes no difference, and would swamp the free edges.
    offsets = [
        costs.new_zeros(size).scatter_reduce_(0, lines, costs, "amin", include_self=False)
        * (whole and not is_square)
        for size, lines, whole in zip((n, m), (rows, columns), is_whole, strict=True)
    ]
    live = Graph(rows, columns, costs - offsets[0][rows] - offsets[1][columns], n, m)
    edges = _edges(live if is_square else _joined(live, is_whole))
    most_gap = math.inf if scaling.magnitude == math.inf else 0.5  # which leaves integers no better total
    goal = Goal(scaling.tolerance * min(counts), most_gap)
    if (matching := match_in_full(edges, solvers, goal)) is None:
        return failure(Status.INFEASIBLE, graph.n, graph.m, device)

    u, v = edges.least_offers(matching.prices), 0 - matching.prices
    if not is_square:
        u, v = (u[:n] + v[m:]) / 2, (v[:m] + u[n:]) / 2
    is_matched = matching.columns[:n] < m
    taken = (matching.columns[:n][rows] == columns).nonzero()[:, 0]
    pairs = graph.take(taken)
    result.columns[0, pairs.rows], result.rows[0, pairs.columns] = pairs.columns, pairs.rows
    result.row_duals[0, row_ids] = (u + offsets[0]) / scaling.factor
    result.col_duals[0, column_ids] = (v + offsets[1]) / scaling.factor
    result.total[0] = pairs.costs.sum() / scaling.factor
    slack = (live.costs[taken] - u[rows[taken]] - v[columns[taken]]).sum()
    gap = (slack - u[~is_matched].sum() - v[matching.owners[:m] >= n].sum()).abs()
    result.gap[0] = gap / abs(scaling.factor)
    if scaling.tolerance and gap > NEGLIGIBLE * costs[taken].abs().sum():
        result.status[0] = Status.WITHIN_TOLERANCE
    return result


def _joined(graph: Graph, is_whole: list[bool]) -> Graph:
    rows, columns, costs, n, m = graph
    free_rows, free_columns = (
        torch.arange(size * (not whole), device=rows.device)
        for size, whole in zip((n, m), is_whole, strict=True)
    )
    all_rows, order = torch.cat([rows, n + columns, free_rows, n + free_columns]).sort(stable=True)
    all_columns = torch.cat([columns, m + rows, m + free_rows, free_columns])
    all_costs = torch.cat([costs, costs, costs.new_zeros(len(free_rows) + len(free_columns))])
    return Graph(all_rows, all_columns[order], all_costs[order], n + m, n + m)


def _edges(graph: Graph) -> Edges:
    starts = torch.searchsorted(graph.rows, torch.arange(graph.n + 1, device=graph.rows.device))
    return Edges(starts, graph.rows.int(), graph.columns.int(), graph.costs)
