"""The Walsh–Hadamard transform on a GPU: one kernel if a row fits in shared memory, or else a few."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import launch
from .._runtime.launch import FLOAT_TYPES, Kernel

PADDED_BLOCK = 1184  # the numbers that a warp keeps in shared memory
_LEAST_TILE_BITS, _MOST_TILE_BITS = 13, 15
_HIGH_LEVELS, _HIGH_THREADS = 5, 256


class LowLevelsTask(NamedTuple):
    """Mirrors the struct in ``kernels/hadamard_low.cu``."""

    source: int
    target: int
    count: int  # type: ignore[assignment]
    scale: float


class HighLevelsTask(NamedTuple):
    """Mirrors the struct in ``kernels/hadamard_high.cu``."""

    source: int
    target: int
    first_level: int


@functools.cache
def low_levels(source: torch.dtype, target: torch.dtype, levels: int) -> Kernel:
    """Return the kernel for the first ``levels``."""
    defines = {"SOURCE": FLOAT_TYPES[source], "TARGET": FLOAT_TYPES[target], "LEVELS": str(levels)}
    return Kernel("_core/kernels/hadamard_low.cu", "hadamard_low_levels", (LowLevelsTask,), **defines)


@functools.cache
def high_levels(source: torch.dtype, target: torch.dtype) -> Kernel:
    """Return the kernel for five levels whose partners lie far apart."""
    defines = {"SOURCE": FLOAT_TYPES[source], "TARGET": FLOAT_TYPES[target]}
    return Kernel("_core/kernels/hadamard_high.cu", "hadamard_high_levels", (HighLevelsTask,), **defines)


def _shared_bytes(tile_bits: int, real: torch.dtype) -> int:
    return (PADDED_BLOCK * real.itemsize) << (tile_bits - 10)


def on_cuda(x: Tensor) -> Tensor:
    """Transform the last dimension of a tensor that is not empty."""
    device, count, length = x.device, x.numel(), x.shape[-1]
    real = torch.float64 if x.dtype == torch.float64 else torch.float32
    room, levels = launch.device_limits(device).shared_bytes, length.bit_length() - 1
    low = levels
    while _shared_bytes(tile_bits := max(low, _LEAST_TILE_BITS), real) > room or low > _MOST_TILE_BITS:
        low -= _HIGH_LEVELS
    source, result = x.contiguous(), x.new_empty(x.shape)
    partway = result if low == levels or x.dtype == real else x.new_empty(x.shape, dtype=real)
    task = LowLevelsTask(source.data_ptr(), partway.data_ptr(), count, length**-0.5)
    shape = -(-count >> tile_bits), 1 << tile_bits - 5, _shared_bytes(tile_bits, real)
    low_levels(x.dtype, partway.dtype, low).launch(device, *shape, task)
    for level in range(low, levels, _HIGH_LEVELS):
        target = result if level + _HIGH_LEVELS == levels else partway
        rest = HighLevelsTask(partway.data_ptr(), target.data_ptr(), level)
        high_levels(real, target.dtype).launch(device, count // 32 // _HIGH_THREADS, _HIGH_THREADS, 0, rest)
    return result
