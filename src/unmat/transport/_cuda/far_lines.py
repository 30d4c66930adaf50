"""The gradient's sums of differences at far points, which the host need not know."""

from torch import Tensor

from ..._runtime import Kernel, cdiv, kernel_variants


@kernel_variants()
def kernel() -> Kernel:
    return Kernel(__file__, "sum_far_lines")


def add_differences(tile: Tensor, own: Tensor, others: Tensor, far: Tensor, sums: Tensor) -> None:
    """Do as the function of this name in ``_far_lines.py``."""
    (problems, lines, length), (_, line_stride, entry_stride) = tile.shape, tile.stride()
    kernel().bind(tile.device, cdiv(far.numel(), 4), 128)(
        tile=tile.data_ptr(), line_stride=line_stride, entry_stride=entry_stride, far=far.data_ptr(),
        own=own.data_ptr(), others=others.data_ptr(), points_stride=own.stride(0), sums=sums.data_ptr(),
        sums_stride=far.stride(0), problems=problems, lines=lines, length=length, depth=own.shape[2],
    )  # fmt: skip
