"""The candidate-list solver on stored costs."""

import math

import torch
from torch import Tensor

from ..._core._cuda.groups import GROUP_BYTES, MAX_TEAM, team_memory
from ..._core._cuda.transpose import contiguous_copy
from ..._runtime import Constants, Kernel, address, allocator, cdiv, gpu, kernel_variants
from .._problem import Scaling, Shape, Solver
from .._result import packed_size
from .problem import ELEMENTS, problem_fields, solver_kernel

MAX_THREADS = 512
FIXED_BYTES = GROUP_BYTES + Constants("assignment/_cuda/market.cuh").ARRAYS_BYTES
_AS_GIVEN = [(dtype, False) for dtype in ELEMENTS]


@kernel_variants([*_AS_GIVEN[:4], (torch.float64, True)], _AS_GIVEN[4:])
def kernel(dtype: torch.dtype, rounds_down: bool) -> Kernel:
    return solver_kernel(__file__, "solve_by_lists", dtype, ROUNDS_DOWN=rounds_down)


def state_bytes(short: int, long: int) -> int:
    """Return room for ``Arrays`` of ``market.cuh``, with its padding."""
    return (380 * short + 44 * long + 512) // 16 * 16


def prepare(
    shape: Shape, dtype: torch.dtype, device: torch.device, scaling: Scaling, team: int, threads: int,
    patience: int = 0, pause: int = 0, may_copy: bool = False,
) -> Solver:  # fmt: skip
    """Give each problem a ``team`` of blocks, as far as the card has them. ``lists.cu`` tells of the rest."""
    (batch, n, m), limits, threads = shape, gpu.limits(device), min(threads, MAX_THREADS)
    team = max(1, min(team, limits.multiprocessors // batch, MAX_TEAM))
    state = state_bytes(min(n, m), max(n, m))
    # Blocks that will share a multiprocessor also share its memory, of which each loses 1 KiB.
    neighbours = min(cdiv(batch, limits.multiprocessors), MAX_THREADS // threads)
    room = (limits.shared_bytes + 1024) // neighbours - 1024
    shared_bytes = FIXED_BYTES if team > 1 else min(FIXED_BYTES + state, room)
    stride = 16 * cdiv(n + m, 4) + (0 if shared_bytes == FIXED_BYTES + state else state)
    rounds_down = (
        may_copy and scaling.limit == math.inf
    )  # Rounded, the ties at a limit would all be in doubt.
    rounded_at, stride = stride, stride + 16 * cdiv(n * m, 4) * rounds_down
    launch = kernel(dtype, rounds_down).bind(
        device, batch * team, threads, shared_bytes, cooperative=team > 1,
        **problem_fields(shape, scaling, shared_bytes), workspace_stride=stride, team_blocks=team,
        patience=patience, pause=pause, rounded_at=rounded_at,
    )  # fmt: skip
    new_result = allocator([packed_size(*shape)], torch.int64, device)
    new_workspace = team_memory(batch * stride // 8, batch, team, device)

    def solve(cost: Tensor, row_mask: Tensor | None, col_mask: Tensor | None) -> Tensor:
        batch_stride, row_stride, col_stride = cost.stride()
        if (col_stride if n < m else row_stride if m < n else min(row_stride, col_stride)) > 1:
            # The kernel reads along the long side several times, which repays a copy.
            cost = contiguous_copy(cost) if n <= m else contiguous_copy(cost.mT).mT
            batch_stride, row_stride, col_stride = cost.stride()
        packed, (workspace, mailboxes) = new_result(), new_workspace()
        launch.queue({
            "batch_stride": batch_stride, "row_stride": row_stride, "col_stride": col_stride,
            "row_mask": address(row_mask), "col_mask": address(col_mask), "result": packed.data_ptr(),
            "cost": cost.data_ptr(), "workspace": workspace.data_ptr(), "mailboxes": mailboxes,
        })  # fmt: skip
        return packed

    return solve
