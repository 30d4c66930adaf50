"""Both products of a sketched layer in one Hopper kernel."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import launch, tile_maps
from .._runtime.launch import FLOAT_TYPES, Kernel
from ._stacks import copied

TILE = 64
_TILE_BYTES, _WARP_ROWS = 2 * TILE * TILE, 16
_CACHE_BYTES = 50 * 2**20  # Hopper's L2


class LowRankTask(NamedTuple):
    """Mirrors the struct in ``kernels/low_rank.cu``."""

    x: bytes
    down: bytes
    up: bytes
    y: bytes
    bias: int
    inner: int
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
        return tiles * _TILE_BYTES + self.stages * (128 * self.groups + 16) + 16


@functools.cache
def low_rank(dtype: torch.dtype, shape: Shape) -> Kernel:
    """Return the kernel for a half type."""
    defines = {name.upper(): str(value) for name, value in shape._asdict().items()}
    return Kernel(
        "nn/kernels/low_rank.cu", "multiply_low_rank", (LowRankTask,), ELEMENT=FLOAT_TYPES[dtype], **defines
    )


def wins(rows: int, inputs: int, outputs: int) -> bool:
    """Say whether the kernel is at least as fast as two cuBLAS calls.

    A cluster has at most 8 blocks, so with few rows it reads large factors slower than the whole GPU does.
    """
    return rows >= 2048 or inputs + outputs <= 12_288 + 4 * rows


@functools.lru_cache(maxsize=1024)
def _shape_for(tiles: int, multiprocessors: int) -> Shape:
    # A cluster lies within one group of 16 or 18 multiprocessors, so large ones cannot cover them all.
    for cluster in (8, 4):
        if tiles * cluster <= multiprocessors * 9 // 10:
            return Shape(cluster, 4, 4)
    if tiles <= multiprocessors:
        return Shape(2 if 2 * tiles <= multiprocessors else 1, 2, 10)
    return Shape(1, 2, 4)  # Two fit on a multiprocessor.


def _aligned(tensor: Tensor) -> Tensor:
    is_ready = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


def _start_of(top: Tensor, bottom: Tensor) -> Tensor:
    """Return a tensor from whose address the rows of both follow each other."""
    address = top.data_ptr()
    is_joined = bottom.data_ptr() == address + top.nbytes and top.is_contiguous() and bottom.is_contiguous()
    return top if is_joined and address % 16 == 0 else copied(top, bottom).contiguous()


def multiply(
    x: Tensor, s1: Tensor, u2: Tensor, u1: Tensor, s2: Tensor, bias: Tensor | None, keeps_inner: bool
) -> tuple[Tensor, Tensor]:
    """Return (x A) B + bias, and x A as [rows, 64] or [0, 64]. The arguments must suit the kernel."""
    device, (top_width, inputs), outputs = x.device, s1.shape, u1.shape[1]
    rows, width = x.numel() // inputs, top_width + u2.shape[0]
    y, inner = x.new_empty(*x.shape[:-1], outputs), x.new_empty(rows if keeps_inner else 0, TILE)
    x, down, up, bias = (
        _aligned(x),
        _start_of(s1, u2),
        _start_of(u1, s2),
        bias if bias is None else _aligned(bias),
    )
    tile_map = tile_maps.tile_map
    task = LowRankTask(
        tile_map(device, x.data_ptr(), rows, inputs, TILE),
        tile_map(device, down.data_ptr(), width, inputs, TILE),
        tile_map(device, up.data_ptr(), width, outputs, TILE),
        tile_map(device, y.data_ptr(), rows, outputs, _WARP_ROWS),
        0 if bias is None else bias.data_ptr(),
        inner.data_ptr() if keeps_inner else 0,
        rows,
        inputs,
        outputs,
        2 * rows * (inputs + outputs) > _CACHE_BYTES,
    )
    tiles = -(-rows // TILE)
    shape = _shape_for(tiles, launch.device_limits(device).multiprocessors)
    low_rank(x.dtype, shape).launch(
        device, tiles * shape.cluster, 128 * shape.groups + 32, shape.shared_bytes, task
    )
    return y, inner
