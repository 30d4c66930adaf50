"""The registered operators. They take flat batches and return an ``Assignment``'s packed buffer."""

from typing import Any

import torch
from torch import Tensor

from .._core.padding import PADDINGS
from .._runtime import contiguous, default_backend, define_op, per_shape
from ._backend import backend_for
from ._padding import AssignmentPadding
from ._problem import Scaling, Shape, Solver, blank_result
from ._result import packed_size

_OPTIONS = (
    "Tensor? row_mask, Tensor? col_mask, bool maximize, float? cost_limit, float tolerance, str? backend"
)


@per_shape
def _prepared(shape: Shape, dtype: torch.dtype, device: torch.device, options: Any, _: object) -> Solver:
    backend = backend_for(options[-1], device)
    if 0 in shape:
        return lambda *_: blank_result(*shape, device)._packed
    return backend.prepare(shape, dtype, device, Scaling.of(dtype, *shape[1:], *options[:-1]))


def _fake_solve(cost: Tensor, *_: object) -> Tensor:
    return cost.new_empty(packed_size(*cost.shape), dtype=torch.int64)


@define_op(f"_assignment_solve(Tensor cost, {_OPTIONS}) -> Tensor", _fake_solve)
def solve_op(cost: Any, row_mask: Tensor | None, col_mask: Tensor | None, *options: Any) -> Tensor:
    if row_mask is not None or col_mask is not None:
        row_mask, col_mask = contiguous(row_mask), contiguous(col_mask)
    solve = _prepared(cost.shape, cost.dtype, cost.device, options, default_backend())
    return solve(cost, row_mask, col_mask)


@define_op(f"_assignment_solve_waiting(Tensor cost, {_OPTIONS}) -> Tensor", _fake_solve)
def solve_waiting_op(cost: Any, row_mask: Tensor | None, col_mask: Tensor | None, *options: Any) -> Tensor:
    _, n, m = cost.shape
    backend, scaling = backend_for(options[-1], cost.device), Scaling.of(cost.dtype, n, m, *options[:-1])
    solve = backend.prepare_waiting(cost.shape, cost.dtype, cost.device, scaling)
    return solve(cost, contiguous(row_mask), contiguous(col_mask))


def _fake_solve_implicit(q: Tensor, k: Tensor, *_: object) -> Tensor:
    return q.new_empty(packed_size(q.shape[0], q.shape[1], k.shape[1]), dtype=torch.int64)


@define_op(
    f"_assignment_solve_implicit(Tensor q, Tensor k, str metric, {_OPTIONS}) -> Tensor", _fake_solve_implicit
)
def solve_implicit_op(q: Tensor, k: Tensor, metric: str, *options: Any) -> Tensor:
    backend, (batch, n, _), m = backend_for(options[-1], q.device), q.shape, k.shape[1]
    if not (batch and n and m):
        return blank_result(batch, n, m, q.device)._packed
    return backend.solve_implicit(q, k, metric, options[:2], Scaling.of(torch.float64, n, m, *options[2:-1]))


PADDINGS["_assignment_solve"] = PADDINGS["_assignment_solve_implicit"] = AssignmentPadding
