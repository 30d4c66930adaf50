"""What the launches of the solvers over ``resident.cuh`` share."""

import torch
from torch import Tensor

from ..._runtime import Kernel, address, allocator
from .._problem import Scaling, Shape, Solver
from .._result import packed_size
from .problem import problem_fields


def cost_bytes(short: int, long: int, dtype: torch.dtype) -> int:
    """Return the shared memory that the costs take."""
    return short * (long + 1) * (4 if dtype in (torch.float16, torch.bfloat16, torch.float32) else 8)


def bind(
    kernel: Kernel, shape: Shape, device: torch.device, scaling: Scaling, threads: int, shared_bytes: int
) -> Solver:
    """Give each problem a block."""
    fields = problem_fields(shape, scaling, shared_bytes)
    launch = kernel.bind(device, shape[0], threads, shared_bytes, **fields)
    new_result = allocator([packed_size(*shape)], torch.int64, device)

    def solve(cost: Tensor, row_mask: Tensor | None, col_mask: Tensor | None) -> Tensor:
        packed, (batch_stride, row_stride, col_stride) = new_result(), cost.stride()
        launch.queue({
            "batch_stride": batch_stride, "row_stride": row_stride, "col_stride": col_stride,
            "cost": cost.data_ptr(), "result": packed.data_ptr(),
            "row_mask": address(row_mask), "col_mask": address(col_mask),
        })  # fmt: skip
        return packed

    return solve
