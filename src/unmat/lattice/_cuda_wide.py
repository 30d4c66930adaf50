"""The product with many half-precision vectors on Hopper, which decodes the matrix into registers."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import launch
from .._runtime.launch import Kernel
from .._runtime.memory import address
from . import _cuda_tasks as tasks
from ._cuda_plans import spreading_bytes, tuned
from ._cuda_tasks import WideShape
from ._cuda_tiles import with_adjacent_values
from ._format import BLOCK, Rotation

TILE = 64
# Each takes over half of the shared memory, for the reason in ``spreading_bytes``.
SHAPES = (
    WideShape(512, 4, 1, 6, 2),
    WideShape(512, 2, 1, 8, 2),
    WideShape(512, 1, 1, 16, 2),
    WideShape(256, 2, 2, 6, 2),
    WideShape(256, 1, 2, 8, 2),
    WideShape(256, 1, 4, 6, 2),
)
_TILE_BYTES, _CODEBOOK_BYTES = 2 * TILE * TILE, 256 * 32 * 4
# For fewer, their digits are quicker. For more, so is decoding the matrix once for cuBLAS.
_VECTORS = range(33, 2049)
_MAX_WIDTH = 2**30


class Plan(NamedTuple):
    """The two kernels, and how the second cuts the result."""

    arrange: Kernel
    multiply: Kernel
    shape: WideShape
    row_blocks: int
    batches: int


def entry(bits: int, shape: WideShape) -> str:
    """Name the entry of the tuned table that holds how long one wave of such blocks takes."""
    return f"{bits} bits, wave of {shape.rows} rows by {TILE * shape.column_tiles} vectors"


@functools.lru_cache(maxsize=4096)
def plan(
    device: torch.device, dtype: torch.dtype, vectors: int, rows: int, width: int, bits: int
) -> Plan | None:
    """Return the launches that end soonest, or None for a product that is not for these kernels."""
    limits = launch.device_limits(device)
    if (
        limits.capability != launch.HOPPER
        or dtype.itemsize != 2
        or vectors not in _VECTORS
        or width > _MAX_WIDTH
    ):
        return None

    def cuts(shape: WideShape) -> tuple[int, int]:
        return -(-rows // shape.rows), -(-vectors // (TILE * shape.column_tiles))

    def time(shape: WideShape) -> int:
        down, across = cuts(shape)
        return -(-down * across // limits.multiprocessors) * tuned()[entry(bits, shape)][0]

    shape = min(SHAPES, key=time)
    return Plan(tasks.arrange(dtype), tasks.multiply_wide(dtype, bits, shape), shape, *cuts(shape))


def multiply(
    chosen: Plan, x: Tensor, codes: Tensor, scales: Tensor, rotation: Rotation, bias: Tensor | None
) -> Tensor:
    """Return x Wᵀ + bias for vectors [T, features]."""
    (rows, blocks, _), device, vectors, shape = codes.shape, x.device, x.shape[0], chosen.shape
    x, turns, stage_bytes = (
        with_adjacent_values(x),
        2 * -(-BLOCK * blocks // 128),
        shape.column_tiles * _TILE_BYTES,
    )
    tile_bytes = chosen.batches * turns * stage_bytes
    y, scratch = x.new_empty((vectors, rows)), codes.new_empty(tile_bytes + 4 * vectors)
    arranged = scratch.data_ptr(), scratch.data_ptr() + tile_bytes
    source = rotation.features, BLOCK * blocks, rotation.seed, rotation.mixes, x.data_ptr(), x.stride(0)
    room = max(16, spreading_bytes(launch.device_limits(device), vectors))
    chosen.arrange.launch(
        device, vectors, 128, room, (*source, *arranged, turns, shape.column_tiles), False, True
    )
    operands = codes.data_ptr(), scales.data_ptr(), address(bias), y.data_ptr()
    task = *arranged, *operands, vectors, rows, blocks // tasks.WIDE_PIECE, chosen.row_blocks
    shared_bytes = _CODEBOOK_BYTES + shape.splits * shape.stages * (stage_bytes + 16)
    chosen.multiply.launch(
        device, chosen.row_blocks * chosen.batches, shape.threads, shared_bytes, task, False, True
    )
    return y
