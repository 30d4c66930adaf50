"""A copy of transposed matrices on a GPU, where PyTorch's general one reads them uncoalesced."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.launch import Kernel


class TransposeTask(NamedTuple):
    """Mirrors the struct in ``kernels/transpose.cu``."""

    source: int
    target: int
    batch_stride: int
    col_stride: int
    rows: int
    cols: int


TRANSPOSE = {
    size: Kernel("_core/kernels/transpose.cu", "transpose", (TransposeTask,), WORD=word)
    for size, word in ((2, "short"), (4, "int"), (8, "i64"))
}


def contiguous_copy(matrices: Tensor) -> Tensor:
    """Return non-empty ``matrices`` [B, N, M], of 2 to 8 bytes an element, with contiguous rows."""
    (batch, rows, cols), (batch_stride, row_stride, col_stride) = matrices.shape, matrices.stride()
    if row_stride != 1:
        return matrices.contiguous()
    copy = torch.empty(batch, rows, cols, dtype=matrices.dtype, device=matrices.device)
    task = TransposeTask(matrices.data_ptr(), copy.data_ptr(), batch_stride, col_stride, rows, cols)
    size, tiles = matrices.element_size(), batch * -(-rows // 32) * -(-cols // 32)
    TRANSPOSE[size].launch(matrices.device, tiles, 256, 32 * 33 * size, task)
    return copy
