"""The registered operators. They take flat batches and return an ``Assignment``'s packed buffer."""

import functools

import torch
from torch import Tensor

from .._core.costs import TILE_ELEMENTS, PointCosts
from .._core.padding import PADDINGS
from .._runtime import backend as backends
from .._runtime.backend import choose_implementation, default_backend_key
from .._runtime.ops import define_op
from ._padding import AssignmentPadding
from ._problem import MAX_WHOLE_COSTS, Scaling, Solver, blank_result, join_results, solve_parts
from ._result import Assignment, packed_size

_OPTIONS = (
    "Tensor? row_mask, Tensor? col_mask, bool maximize, float? cost_limit, float tolerance, str? backend"
)


implementation_for = functools.partial(backends.implementation_for, __name__)


@functools.lru_cache(1024)
def _prepared(
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    default_backend: object,  # only part of the cache's key
    maximize: bool,
    cost_limit: float | None,
    tolerance: float,
    backend: str | None,
) -> Solver:
    implementation = choose_implementation(backend, device)
    if 0 in shape:
        return lambda *_: blank_result(*shape, device)._packed
    scaling = Scaling.of(dtype, *shape[1:], maximize, cost_limit, tolerance)
    if implementation == "cuda":
        return implementation_for(backend, device).prepare(shape, dtype, device, scaling)
    return functools.partial(implementation_for(backend, device).solve, scaling=scaling)


def _solve(cost: Tensor, row_mask: Tensor | None, col_mask: Tensor | None, *options: object) -> Tensor:
    solver = _prepared(cost.shape, cost.dtype, cost.device, default_backend_key(), *options)
    return solver(cost, row_mask, col_mask)


def _solve_implicit(
    q: Tensor,
    k: Tensor,
    metric: str,
    row_mask: Tensor | None,
    col_mask: Tensor | None,
    maximize: bool,
    cost_limit: float | None,
    tolerance: float,
    backend: str | None,
) -> Tensor:
    implementation = choose_implementation(backend, q.device)
    solver = implementation_for(backend, q.device)
    (batch, n, _), m = q.shape, k.shape[1]
    if not (batch and n and m):
        return blank_result(batch, n, m, q.device)._packed
    scaling = Scaling.of(torch.float64, n, m, maximize, cost_limit, tolerance)
    if implementation == "reference":
        return solver.solve_implicit(q, k, metric, row_mask, col_mask, scaling)

    if n * m > MAX_WHOLE_COSTS:

        def solve_one(x: Tensor, y: Tensor) -> Assignment:
            return solver.solve_points(PointCosts.from_vectors(x[None], y[None], metric), scaling)

        return solve_parts(
            (batch, n, m),
            row_mask,
            col_mask,
            q.device,
            lambda parts: (solve_one(*p.points(q, k)) for p in parts),
        )

    # A tile holds one or more whole problems, which are then solved as stored costs.
    step = TILE_ELEMENTS // (n * m)
    pieces = []
    for first in range(0, batch, step):
        some = slice(first, first + step)
        masks = [None if mask is None else mask[some] for mask in (row_mask, col_mask)]
        costs = PointCosts.from_vectors(q[some], k[some], metric, *masks)
        pieces.append(
            _solve(costs.tile(implementation), masks[0], masks[1], maximize, cost_limit, tolerance, backend)
        )
    return join_results(pieces, n, m)


def _fake_solve(cost: Tensor, *_: object) -> Tensor:
    return cost.new_empty(packed_size(*cost.shape), dtype=torch.int64)


def _fake_solve_implicit(q: Tensor, k: Tensor, *_: object) -> Tensor:
    return q.new_empty(packed_size(q.shape[0], q.shape[1], k.shape[1]), dtype=torch.int64)


solve_op = define_op(f"_assignment_solve(Tensor cost, {_OPTIONS}) -> Tensor", _solve, _fake_solve)
solve_implicit_op = define_op(
    f"_assignment_solve_implicit(Tensor q, Tensor k, str metric, {_OPTIONS}) -> Tensor",
    _solve_implicit,
    _fake_solve_implicit,
)
PADDINGS["_assignment_solve"] = PADDINGS["_assignment_solve_implicit"] = AssignmentPadding
