"""The random rotation, and its inverse."""

import torch
from torch import Tensor

from ..._core.batches import as_vectors
from ..._runtime import FLOAT_TYPES, Fields, Kernel, address, cdiv, kernel_variants
from .._format import SEGMENT, Rotation


@kernel_variants(
    [(one, one, back) for one in FLOAT_TYPES for back in (False, True)], [(torch.half, torch.float, False)]
)
def kernel(source: torch.dtype, target: torch.dtype, back: bool) -> Kernel:
    """The two types are both float64, or neither."""
    return Kernel(__file__, "rotate_vectors", SOURCE=source, TARGET=target, BACK=back)


def rotation_fields(rotation: Rotation) -> Fields:
    """Return those of ``rotation.cuh``."""
    return dict(rotation._asdict(), width=rotation.width)


def rotate(
    x: Tensor,
    rotation: Rotation,
    back: bool = False,
    dtype: torch.dtype | None = None,
    divisors: Tensor | None = None,
) -> Tensor:
    """Each vector is also divided by its divisor."""
    (x, stride), count = as_vectors(x), len(x)
    result = x.new_empty(count, rotation.features if back else rotation.width, dtype=dtype)
    kernel(x.dtype, result.dtype, back).bind(x.device, cdiv(count * cdiv(rotation.width, SEGMENT), 4), 128)(
        **rotation_fields(rotation), source=x.data_ptr(), source_stride=stride, vectors=count,
        target=result.data_ptr(), divisors=address(divisors),
    )  # fmt: skip
    return result
