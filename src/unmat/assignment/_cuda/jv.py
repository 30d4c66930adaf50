"""Jonker and Volgenant's algorithm, for problems whose sides are both short."""

import torch

from ..._core._cuda.groups import GROUP_BYTES
from ..._runtime import Constants, Kernel, kernel_variants
from ..._runtime.gpu import Limits
from .._problem import Scaling, Shape, Solver
from . import resident
from .problem import VARIANTS, solver_kernel

_CONSTANTS = Constants("assignment/_cuda/jv.cu")


@kernel_variants(VARIANTS)
def kernel(dtype: torch.dtype) -> Kernel:
    return solver_kernel(__file__, "solve_by_jv", dtype)


def _shared_bytes(short: int, long: int, dtype: torch.dtype) -> int:
    return GROUP_BYTES + _CONSTANTS.LINES_BYTES + resident.cost_bytes(short, long, dtype)


def fits(short: int, long: int, dtype: torch.dtype, limits: Limits) -> bool:
    """Whether the kernel takes a problem with these sides."""
    return long <= _CONSTANTS.MAX_SIDE and _shared_bytes(short, long, dtype) <= limits.shared_bytes


def prepare(shape: Shape, dtype: torch.dtype, device: torch.device, scaling: Scaling, threads: int) -> Solver:
    """Give each problem a block."""
    shared_bytes = _shared_bytes(min(shape[1:]), max(shape[1:]), dtype)
    return resident.bind(kernel(dtype), shape, device, scaling, threads, shared_bytes)
