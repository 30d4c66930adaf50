"""Which solvers take one large problem on points, and for how long."""

import torch

from ..._core.costs import PointCosts
from ..._runtime import gpu
from .._generation import generate_edges
from .._problem import Scaling, failure
from .._result import Assignment, Status
from . import lists, shapes
from .edges import PointEdges
from .implicit import ImplicitLists
from .screen import screen_of

MAX_HELD_COSTS = 1 << 28  # 2 GiB
MIN_GENERATED_COSTS = 1 << 26  # With fewer, edge generation's thousands of rounds are no quicker than lists.
# Candidate lists go first, since they read random costs only a few times. These count costs read.
PATIENCE, PASSES = 1 << 34, 3
HELD_PAUSE, HOST_PAUSE = 1 << 25, 1 << 28  # what a pause for lists takes, in a kernel and through the host


def most_held(device: torch.device) -> int:
    """Count the float64 costs in 1/32 of the card. Going by free memory, results would not repeat."""
    return min(MAX_HELD_COSTS, gpu.limits(device).memory_bytes // 32 // 8)


def _solve_held(points: PointCosts, scaling: Scaling, patience: int) -> Assignment | None:
    n, m, device = points.x.shape[1], points.y.shape[1], points.x.device
    team, threads = shapes.tuned_shape(1, n, m)
    launch = team or 1, threads if team else 256
    solve = lists.prepare((1, n, m), torch.float64, device, scaling, *launch, patience, HELD_PAUSE // m)
    result = Assignment(solve(points.tile(), None, None), (1,), n, m)
    return result if not patience or int(result.status) <= Status.INVALID else None


def solve_points(points: PointCosts, scaling: Scaling) -> Assignment:
    """Solve one problem that has no more rows than columns."""
    n, m, device = points.x.shape[1], points.y.shape[1], points.x.device
    patience = max(PATIENCE // m, PASSES * n) if n * m >= MIN_GENERATED_COSTS else 0
    if n * m <= most_held(device):
        streamed, result = None, _solve_held(points, scaling, patience)
    elif bool(points.x_norms.isfinite().all() & points.y_norms.isfinite().all()):
        streamed = ImplicitLists(points, scaling)
        result = streamed.solve(patience, HOST_PAUSE // m)
    else:
        return failure(Status.INVALID, n, m, device)
    if result is None and patience:
        screen = streamed.screen if streamed else screen_of(points, scaling.factor)
        result = generate_edges(PointEdges(points, scaling.factor, screen), n, m, scaling, device)
    result = result or (streamed.solve() if streamed else _solve_held(points, scaling, 0))
    assert result is not None
    return result
