"""What the launches of all the solvers share, as ``problem.cuh`` is for their kernels."""

import torch

from ..._runtime import FLOAT_TYPES, Fields, Kernel
from .._problem import Scaling, Shape

ELEMENTS = (*FLOAT_TYPES, torch.int32, torch.int64)
VARIANTS = [(dtype,) for dtype in ELEMENTS]


def solver_kernel(launcher: str, name: str, dtype: torch.dtype, **defines: object) -> Kernel:
    """Return a solver for costs of ``dtype``."""
    return Kernel(launcher, name, ELEMENT=dtype, IS_INTEGER=not dtype.is_floating_point, **defines)


def problem_fields(shape: Shape, scaling: Scaling, shared_bytes: int) -> Fields:
    """Return all but the addresses and strides, with no masks."""
    sizes = dict(batch=shape[0], rows=shape[1], cols=shape[2], shared_bytes=shared_bytes)
    return dict(row_mask=0, col_mask=0, **sizes, **scaling._asdict())
