"""Launches the solvers on a GPU. Stored costs take one launch for each ε, which also tests convergence."""

import functools

import torch
from torch import Tensor

from .._runtime import launch
from .._runtime.memory import address
from . import _cuda_plans, _cuda_points
from ._cuda_points import solve_shard
from ._cuda_tasks import MAILBOX_WORDS, Numbers
from ._points import fits_whole
from ._problem import COLUMNS, ROWS, Problem, Settings
from ._tiles import Tiles

__all__ = ["planned", "solve", "solve_shard"]


@functools.lru_cache(1024)
def planned(
    shape: tuple[int, int, int],
    numbers: Numbers,
    contiguous_side: int | None,
    quadratic: bool,
    one_launch: bool,
    balanced: bool,
    device: torch.device,
) -> _cuda_plans.Plan:
    """Return the plan of a solve, which is worth keeping when the kernel takes microseconds."""
    limits = launch.device_limits(device)
    small = (
        _cuda_plans.plan_in_registers(shape, numbers[0])
        if balanced and one_launch and not quadratic
        else None
    )
    return small or _cuda_plans.plan_for(shape, numbers, contiguous_side, quadratic, one_launch, limits)


def solve(problem: Problem, start: Tensor | None, settings: Settings) -> Tensor:
    """Solve a batch, and return the packed result."""
    cost, second, a, b = problem
    if second is not None:
        if not fits_whole(problem.shape, problem.first.shape[2]):
            return _cuda_points.solve(problem, start, settings)
        # Rounded to float32, the costs could be off by more than ε, or than dual ascent's slacks.
        cost = Tiles(problem, settings).costs(ROWS)
    elif cost.dtype not in launch.FLOAT_TYPES:
        cost = cost.to(torch.float32 if cost.element_size() <= 2 else torch.float64)

    batch, n, m = shape = cost.shape
    batch_stride, row_stride, col_stride = cost.stride()
    contiguous_side = ROWS if col_stride == 1 or m == 1 else COLUMNS if row_stride == 1 else None
    device, costs = cost.device, cost.data_ptr()
    kernel, blocks, team, threads, shared_bytes, words, layout = planned(
        shape,
        (cost.dtype, problem.dtype),
        contiguous_side,
        settings.quadratic,
        len(settings.epsilons) == 1,
        settings.relax is None,
        device,
    )
    aligned = col_stride == 1 and not (costs & 15 or (batch_stride | row_stride | m) & 3)
    result = torch.empty(batch, n + m + 2, dtype=torch.float64, device=device)
    workspace = result.new_empty(batch * words) if words else None
    mailboxes = result.new_zeros(batch * MAILBOX_WORDS) if team > 1 else None
    fields = (
        *(result.data_ptr(), address(a), address(b), address(start), address(workspace), address(mailboxes)),
        *(words, n, m, team, *_cuda_points.stopping_fields(settings)),
        *(costs, batch_stride, row_stride, col_stride, aligned, *layout),
    )
    for stage in settings.stages():
        kernel.launch(device, blocks, threads, shared_bytes, fields + stage, team > 1)
    return result
