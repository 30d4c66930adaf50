"""Both products of a narrow sketched layer in one Hopper kernel."""

from typing import NamedTuple

import torch

from ..._runtime import Kernel, cdiv, gpu, kernel_variants, tma
from .pipeline import TILE, TILE_BYTES, WARP_ROWS, Products, Sizes, blocks_at_once

_CACHE_BYTES = 50 * 2**20  # Hopper's L2

# Fitted on an H100 and an H200: what a multiprocessor takes for a column of 64 rows, what cuBLAS takes for a
# value of x or y, and how much sooner one kernel starts and ends than two.
_COLUMN_NANOSECONDS, _CUBLAS_VALUE_NANOSECONDS, _SAVED_NANOSECONDS = 3.86, 0.00069, 4000


class Shape(NamedTuple):
    """The blocks that share 64 rows, the warpgroups of each, and the stages of its copies."""

    cluster: int
    groups: int
    stages: int

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's ``Shared``."""
        tiles = self.groups * (self.stages + 2) + 1
        return tiles * TILE_BYTES + self.stages * (128 * self.groups + 16) + 16


_SHAPES = Shape(8, 4, 4), Shape(4, 4, 4), Shape(2, 2, 10), Shape(1, 2, 10), Shape(1, 2, 4)


@kernel_variants([(dtype, shape) for dtype in (torch.float16, torch.bfloat16) for shape in _SHAPES])
def kernel(dtype: torch.dtype, shape: Shape) -> Kernel:
    defines = {name.upper(): value for name, value in shape._asdict().items()}
    return Kernel(__file__, "low_rank_gemm_sm90", ELEMENT=dtype, **defines)


def _shape_for(tiles: int, multiprocessors: int) -> Shape:
    for cluster in (8, 4):
        if tiles * cluster <= blocks_at_once(cluster, multiprocessors):
            return Shape(cluster, 4, 4)
    if tiles <= multiprocessors:
        return Shape(2 if 2 * tiles <= multiprocessors else 1, 2, 10)
    return Shape(1, 2, 4)  # Two fit on a multiprocessor.


def bind(sizes: Sizes) -> Products | None:
    """Share out the rows, or return None for sizes that the kernel refuses or loses at."""
    rows, inputs, width, outputs, dtype, device = sizes
    tiles, multiprocessors = cdiv(rows, TILE), gpu.limits(device).multiprocessors
    shape = _shape_for(tiles, multiprocessors)
    busiest = cdiv(tiles * shape.cluster, multiprocessors) / shape.cluster
    lag = (inputs + outputs) * (_COLUMN_NANOSECONDS * busiest - _CUBLAS_VALUE_NANOSECONDS * rows)
    if width > TILE or lag > _SAVED_NANOSECONDS:
        return None
    launch = kernel(dtype, shape).bind(
        device, tiles * shape.cluster, 128 * shape.groups + 32, shape.shared_bytes,
        rows=rows, inputs=inputs, outputs=outputs, evict_first=2 * rows * (inputs + outputs) > _CACHE_BYTES,
    )  # fmt: skip

    def multiply(x: int, down: int, up: int, bias: int, y: int) -> None:
        launch(
            x=tma.tensor_map(device, x, rows, inputs, min(rows, TILE)),
            down=tma.tensor_map(device, down, width, inputs, TILE),
            up=tma.tensor_map(device, up, width, outputs, TILE),
            y=tma.tensor_map(device, y, rows, outputs, WARP_ROWS),
            bias=bias,
        )

    return multiply
