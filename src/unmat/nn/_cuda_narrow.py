"""Both products of a narrow sketched layer in one Hopper kernel."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import tile_maps
from .._runtime.launch import FLOAT_TYPES, Kernel
from .._runtime.memory import address
from ._tiles import TILE, TILE_BYTES, WARP_ROWS, blocks_at_once

_CACHE_BYTES = 50 * 2**20  # Hopper's L2

# Fitted on an H100 and an H200: what a multiprocessor takes for a column of 64 rows, what cuBLAS takes for a
# value of x or y, and how much sooner one kernel starts and ends than two.
_COLUMN_NANOSECONDS, _CUBLAS_VALUE_NANOSECONDS, _SAVED_NANOSECONDS = 3.86, 0.00069, 4000


class LowRankTask(NamedTuple):
    """Mirrors the struct in ``kernels/low_rank.cu``."""

    x: bytes
    down: bytes
    up: bytes
    y: bytes
    bias: int
    rows: int
    inputs: int
    outputs: int
    passing: int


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


@functools.cache
def low_rank(dtype: torch.dtype, shape: Shape) -> Kernel:
    """Return the kernel for a half type."""
    defines = {name.upper(): str(value) for name, value in shape._asdict().items()}
    return Kernel(
        "nn/kernels/low_rank.cu", "multiply_low_rank", (LowRankTask,), ELEMENT=FLOAT_TYPES[dtype], **defines
    )


def _shape_for(tiles: int, multiprocessors: int) -> Shape:
    for cluster in (8, 4):
        if tiles * cluster <= blocks_at_once(cluster, multiprocessors):
            return Shape(cluster, 4, 4)
    if tiles <= multiprocessors:
        return Shape(2 if 2 * tiles <= multiprocessors else 1, 2, 10)
    return Shape(1, 2, 4)  # Two fit on a multiprocessor.


def choose_shape(rows: int, inputs: int, outputs: int, width: int, multiprocessors: int) -> Shape | None:
    """Share out the rows, or return None for sizes that the kernel refuses or loses at."""
    tiles = -(-rows // TILE)
    shape = _shape_for(tiles, multiprocessors)
    busiest = -(-tiles * shape.cluster // multiprocessors) / shape.cluster
    lag = (inputs + outputs) * (_COLUMN_NANOSECONDS * busiest - _CUBLAS_VALUE_NANOSECONDS * rows)
    return shape if width <= TILE and lag <= _SAVED_NANOSECONDS else None


def multiply(shape: Shape, x: Tensor, down: Tensor, up: Tensor, bias: Tensor | None, y: Tensor) -> None:
    """Write x downᵀ upᵀ + bias to ``y``."""
    device, (width, inputs), outputs, tile_map = x.device, down.shape, y.shape[-1], tile_maps.tile_map
    rows = x.numel() // inputs
    task = LowRankTask(
        tile_map(device, x.data_ptr(), rows, inputs, min(rows, TILE)),
        tile_map(device, down.data_ptr(), width, inputs, TILE),
        tile_map(device, up.data_ptr(), width, outputs, TILE),
        tile_map(device, y.data_ptr(), rows, outputs, WARP_ROWS),
        address(bias),
        rows,
        inputs,
        outputs,
        2 * rows * (inputs + outputs) > _CACHE_BYTES,
    )
    blocks = -(-rows // TILE) * shape.cluster
    low_rank(x.dtype, shape).launch(device, blocks, 128 * shape.groups + 32, shape.shared_bytes, task)
