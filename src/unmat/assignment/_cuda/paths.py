"""Shortest augmenting paths, for problems that fit in a block's shared memory."""

import torch
from torch import Tensor

from ..._core._cuda.groups import GROUP_BYTES
from ..._runtime import Kernel, address, allocator, kernel_variants
from ..._runtime.gpu import Limits
from .._problem import Scaling, Shape, Solver
from .._result import packed_size
from .problem import VARIANTS, problem_fields, solver_kernel

MAX_ROWS, _MAX_THREADS = 128, 640


@kernel_variants(VARIANTS)
def kernel(dtype: torch.dtype) -> Kernel:
    return solver_kernel(__file__, "solve_by_paths", dtype)


def _shared_bytes(short: int, long: int, dtype: torch.dtype) -> int:
    cost_bytes = 4 if dtype in (torch.float16, torch.bfloat16, torch.float32) else 8
    return GROUP_BYTES + 52 * short + 8 * long + 4 + short * (long + 1) * cost_bytes


def fits(short: int, long: int, dtype: torch.dtype, limits: Limits) -> bool:
    """Whether the kernel takes a problem with these sides."""
    return short <= MAX_ROWS and _shared_bytes(short, long, dtype) <= limits.shared_bytes


def prepare(shape: Shape, dtype: torch.dtype, device: torch.device, scaling: Scaling, threads: int) -> Solver:
    """Give each problem a block."""
    shared_bytes = _shared_bytes(min(shape[1:]), max(shape[1:]), dtype)
    fields = problem_fields(shape, scaling, shared_bytes)
    launch = kernel(dtype).bind(device, shape[0], min(threads, _MAX_THREADS), shared_bytes, **fields)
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
