"""Launches the solvers for stored costs on a GPU. Nothing here waits for it."""

import torch
from torch import Tensor

from .._core.transpose import contiguous_copy
from . import _cuda_plans
from ._cuda_implicit import solve_points
from ._cuda_tasks import MAILBOX_WORDS, SOLVE_BY_LISTS, SOLVE_BY_PATHS
from ._problem import Scaling, Solver
from ._result import packed_size

__all__ = ["prepare", "solve_points"]


def _as_int64(cost: Tensor) -> Tensor:
    # Through float64, an unsigned cost past the signed range stays too large instead of wrapping.
    return cost.double().clamp_(max=2.0**62).to(torch.int64)


def prepare(
    shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device, scaling: Scaling
) -> Solver:
    """Do all that depends only on the size and options, since a small batch is solved in microseconds."""
    if dtype not in SOLVE_BY_PATHS:
        wider, widen = (torch.int32, Tensor.int) if dtype.itemsize <= 2 else (torch.int64, _as_int64)
        solve_wider = prepare(shape, wider, device, scaling)
        return lambda cost, row_mask, col_mask: solve_wider(widen(cost), row_mask, col_mask)

    batch, n, m = shape
    team, threads, shared_bytes, workspace_stride = _cuda_plans.plan_for(batch, n, m, dtype, device)
    kernel, result_words = (SOLVE_BY_LISTS if team else SOLVE_BY_PATHS)[dtype], packed_size(batch, n, m)
    new_words = torch.empty(0, dtype=torch.int64, device=device).new_empty  # quicker than torch.empty
    constants = (batch, n, m, *scaling, shared_bytes)

    def solve(cost: Tensor, row_mask: Tensor | None, col_mask: Tensor | None) -> Tensor:
        if team and (cost.stride(2) if n < m else cost.stride(1) if m < n else min(cost.stride()[1:])) > 1:
            # The list kernel reads along the long side several times, which repays a copy.
            cost = contiguous_copy(cost) if n <= m else contiguous_copy(cost.mT).mT
        packed = new_words(result_words)
        task = (
            cost.data_ptr(),
            *cost.stride(),
            0 if row_mask is None else (row_mask := row_mask.contiguous()).data_ptr(),
            0 if col_mask is None else (col_mask := col_mask.contiguous()).data_ptr(),
            packed.data_ptr(),
            *constants,
        )
        if team == 0:
            kernel.launch(device, batch, threads, shared_bytes, task)
            return packed
        workspace = torch.empty(batch * workspace_stride, dtype=torch.uint8, device=device)
        mailboxes = (
            torch.zeros(batch * MAILBOX_WORDS, dtype=torch.int64, device=device) if team > 1 else packed
        )
        fields = (*task, workspace.data_ptr(), workspace_stride, team, mailboxes.data_ptr())
        kernel.launch(device, batch * team, threads, shared_bytes, fields, cooperative=team > 1)
        return packed

    return solve
