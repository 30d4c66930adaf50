"""A copy of transposed matrices, where PyTorch's general one reads them uncoalesced."""

from torch import Tensor

from ..._runtime import Kernel, cdiv, kernel_variants


@kernel_variants([(2,), (4,), (8,)])
def kernel(size: int) -> Kernel:
    return Kernel(__file__, "transpose", WORD={2: "short", 4: "int", 8: "i64"}[size])


def contiguous_copy(matrices: Tensor) -> Tensor:
    """Return non-empty ``matrices`` [B, N, M], of 2 to 8 bytes an element, with contiguous rows."""
    (batch, rows, cols), (batch_stride, row_stride, col_stride) = matrices.shape, matrices.stride()
    if row_stride != 1:
        return matrices.contiguous()
    copy, size = matrices.new_empty(batch, rows, cols), matrices.itemsize
    kernel(size).bind(matrices.device, batch * cdiv(rows, 32) * cdiv(cols, 32), 256, 32 * 33 * size)(
        source=matrices.data_ptr(), target=copy.data_ptr(),
        batch_stride=batch_stride, col_stride=col_stride, rows=rows, cols=cols,
    )  # fmt: skip
    return copy
