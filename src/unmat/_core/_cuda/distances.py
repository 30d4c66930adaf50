"""Squared distances, from cuBLAS's dot products."""

import torch
from torch import Tensor

from ..._runtime import Kernel, cdiv, kernel_variants


@kernel_variants()
def kernel() -> Kernel:
    return Kernel(__file__, "finish_distances")


def squared_distances(x: Tensor, y: Tensor, x_norms: Tensor, y_norms: Tensor, share: float) -> Tensor:
    tile = torch.bmm(x, y.mT)
    (batch, rows, cols), across = tile.shape, cdiv(tile.shape[2], 1024)
    kernel().bind(x.device, batch * rows * across, 256 if cols > 128 else 32)(
        tile=tile.data_ptr(), x=x.data_ptr(), y=y.data_ptr(), rows=rows, cols=cols, dimensions=x.shape[2],
        x_norms=x_norms.data_ptr(), y_norms=y_norms.data_ptr(), blocks_per_row=across, cancellation=share,
    )  # fmt: skip
    return tile
