"""Which solvers take a large problem, and for how long.

Candidate lists go first, since they read random costs only a few times. When their patience runs out,
edge generation takes over. If that gives up, the lists finish.
"""

import torch
from torch import Tensor

from ..._core.costs import PointCosts
from ..._flow._cuda.screen import screen_of
from ..._flow._cuda.sources import MatrixEdges, PointEdges
from ..._runtime import gpu
from .._generation import generate_edges, suits_generation
from .._problem import MIN_STEERED_COSTS, Masks, Part, Scaling, Shape, Solver, failure, solve_parts
from .._result import Assignment, Status
from . import graph_solvers, lists, shapes
from .implicit import ImplicitLists

MAX_HELD_COSTS = 1 << 28  # 3 GiB, in float64 and float32
STORED_PASSES, PAUSES_A_PASS = 20, 16
# For streamed costs: the least passes, or else so many costs read; and what a trip to the host counts as.
STREAMED_PASSES, STREAMED_COSTS, TRIP_COSTS = 1.5, 1 << 34, 1 << 28


def most_held(device: torch.device) -> int:
    """Count the costs that fill 1/24 of the card. Going by free memory, results would not repeat."""
    return min(MAX_HELD_COSTS, gpu.limits(device).memory_bytes // 24 // 12)


def is_steered(n: int, m: int) -> bool:
    """Say whether the lists are to stop for edge generation."""
    return n * m >= MIN_STEERED_COSTS and suits_generation(*sorted((n, m)))


def _by_lists(
    cost: Tensor, scaling: Scaling, passes: int, masks: Masks = (None, None), may_copy: bool = False
) -> Assignment:
    """Problems that need more ``passes``, unless that is 0, end with a status past ``INVALID``."""
    batch, n, m = cost.shape
    team, threads = shapes.tuned_shape(batch, short := min(n, m), max(n, m))
    options = team or 1, threads if team else 256, passes * max(n, m), short // PAUSES_A_PASS
    solve = lists.prepare((batch, n, m), cost.dtype, cost.device, scaling, *options, may_copy)
    return Assignment(solve(cost, *masks), (batch,), n, m)


def prepare(shape: Shape, dtype: torch.dtype, device: torch.device, scaling: Scaling) -> Solver:
    """Return a solver for stored float costs that waits for the device."""

    def solve_again(matrix: Tensor) -> Assignment:
        edges = MatrixEdges(matrix, scaling.factor)
        result = generate_edges(edges, graph_solvers, len(matrix), matrix.shape[1], scaling, device)
        return result or _by_lists(matrix[None], scaling, 0)

    def solve(cost: Tensor, *masks: Tensor | None) -> Tensor:
        result = _by_lists(cost, scaling, STORED_PASSES, (masks[0], masks[1]))
        for index in (result.status > Status.INVALID).nonzero()[:, 0].tolist():
            rows, cols = (None if mask is None else mask[index, None] for mask in masks)

            def solve_all(parts: list[Part], one: Tensor = cost[index, None]) -> list[Assignment]:
                return [solve_again(part.costs(one)) for part in parts]

            again = Assignment(solve_parts((1, *shape[1:]), rows, cols, device, solve_all), (), *shape[1:])
            for field in ("columns", "rows", "row_duals", "col_duals", "total", "gap", "status"):
                getattr(result, field)[index] = getattr(again, field)
        return result._packed

    return solve


def solve_points(points: PointCosts, scaling: Scaling) -> Assignment:
    """Solve one problem that has no more rows than columns."""
    n, m, device = points.x.shape[1], points.y.shape[1], points.x.device
    steered = is_steered(n, m)
    if n * m <= most_held(device):
        result = _by_lists(points.tile(), scaling, STORED_PASSES * steered, may_copy=True)
        if not steered or int(result.status) <= Status.INVALID:
            return result
        edges = PointEdges(points, scaling.factor, screen_of(points, scaling.factor))
        return generate_edges(edges, graph_solvers, n, m, scaling, device) or _by_lists(
            points.tile(), scaling, 0, may_copy=True
        )
    if not bool(points.x_norms.isfinite().all() & points.y_norms.isfinite().all()):
        return failure(Status.INVALID, n, m, device)
    streamed = ImplicitLists(points, scaling)
    if steered and not streamed.advance(max(STREAMED_PASSES * m, STREAMED_COSTS / m), TRIP_COSTS // m):
        edges = PointEdges(points, scaling.factor, streamed.screen)
        if generated := generate_edges(edges, graph_solvers, n, m, scaling, device):
            return generated
    return streamed.finish()
