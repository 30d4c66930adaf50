"""Launches the solvers for stored costs on a GPU. Nothing here waits for it."""

import torch
from torch import Tensor

from . import _cuda_plans
from ._cuda_implicit import solve_points
from ._cuda_tasks import MAILBOX_WORDS, SOLVE_BY_LISTS, SOLVE_BY_PATHS
from ._problem import Scaling
from ._result import packed_size

__all__ = ["solve", "solve_points"]


def _widened(cost: Tensor) -> Tensor:
    if cost.element_size() <= 2:
        return cost.to(torch.int32)
    # Through float64, an unsigned cost past the signed range stays too large instead of wrapping.
    return cost.double().clamp_(max=2.0**62).to(torch.int64)


def solve(cost: Tensor, row_mask: Tensor | None, col_mask: Tensor | None, scaling: Scaling) -> Tensor:
    """Return the packed result for ``cost`` [B, N, M]."""
    if cost.dtype not in SOLVE_BY_PATHS:
        cost = _widened(cost)
    (batch, n, m), device = cost.shape, cost.device
    team, threads, shared_bytes, workspace_stride = _cuda_plans.plan_for(
        batch, n, m, cost.element_size(), device
    )
    if team and (cost.stride(2) if n < m else cost.stride(1) if m < n else min(cost.stride()[1:])) > 1:
        # The list kernel reads along the long side several times, which repays a copy.
        cost = cost.contiguous() if n <= m else cost.mT.contiguous().mT
    row_mask = None if row_mask is None else row_mask.contiguous()
    col_mask = None if col_mask is None else col_mask.contiguous()
    packed = torch.empty(packed_size(batch, n, m), dtype=torch.int64, device=device)
    workspace = (
        torch.empty(batch * workspace_stride, dtype=torch.uint8, device=device) if workspace_stride else None
    )
    task = (
        cost.data_ptr(),
        *cost.stride(),
        batch,
        n,
        m,
        0 if row_mask is None else row_mask.data_ptr(),
        0 if col_mask is None else col_mask.data_ptr(),
        *scaling,
        packed.data_ptr(),
        0 if workspace is None else workspace.data_ptr(),
        workspace_stride,
        shared_bytes,
    )
    if team == 0:
        SOLVE_BY_PATHS[cost.dtype].launch(device, batch, threads, shared_bytes, task)
    else:
        mailboxes = (
            torch.zeros(batch * MAILBOX_WORDS, dtype=torch.int64, device=device) if team > 1 else packed
        )
        fields = (*task, team, mailboxes.data_ptr())
        SOLVE_BY_LISTS[cost.dtype].launch(
            device, batch * team, threads, shared_bytes, fields, cooperative=team > 1
        )
    return packed
