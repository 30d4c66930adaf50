"""The Walsh–Hadamard transform: one kernel if a row fits in shared memory, or else a few."""

import torch
from torch import Tensor

from ..._runtime import Constants, Kernel, cdiv, gpu, kernel_variants
from . import hadamard_high

PADDED_BLOCK = Constants("_core/_cuda/butterflies.cuh").PADDED_BLOCK  # a warp's numbers in shared memory
_LEAST_TILE_BITS, _MOST_TILE_BITS = 13, 15
_SAMPLE = [
    (torch.half, torch.half, 7, 13),
    (torch.bfloat16, torch.float, 15, 15),
    (torch.double, torch.double, 14, 14),
    (torch.double, torch.double, 9, 12),
]


@kernel_variants(usual=(), rare=_SAMPLE)
def kernel(source: torch.dtype, target: torch.dtype, levels: int, tile_bits: int) -> Kernel:
    return Kernel(
        __file__, "hadamard_low_levels", SOURCE=source, TARGET=target, LEVELS=levels, TILE_BITS=tile_bits
    )


def _shared_bytes(tile_bits: int, real: torch.dtype) -> int:
    return (PADDED_BLOCK * real.itemsize) << (tile_bits - 10)


def hadamard(x: Tensor) -> Tensor:
    device, count, length = x.device, x.numel(), x.shape[-1]
    real = torch.float64 if x.dtype == torch.float64 else torch.float32
    room, low = gpu.limits(device).shared_bytes, (levels := length.bit_length() - 1)
    most_bits = next(bits for bits in range(_MOST_TILE_BITS, 0, -1) if _shared_bytes(bits, real) <= room)
    while low > most_bits:
        low -= hadamard_high.LEVELS
    tile_bits = max(low, min(_LEAST_TILE_BITS, most_bits))
    source, result = x.contiguous(), x.new_empty(x.shape)
    partway = result if low == levels or x.dtype == real else x.new_empty(x.shape, dtype=real)
    shape = cdiv(count, 1 << tile_bits), 1 << tile_bits - 5, _shared_bytes(tile_bits, real)
    launch = kernel(x.dtype, partway.dtype, low, tile_bits).bind(device, *shape)
    launch(source=source.data_ptr(), target=partway.data_ptr(), count=count, scale=length**-0.5)
    for level in range(low, levels, hadamard_high.LEVELS):
        hadamard_high.transform(partway, result if level + hadamard_high.LEVELS == levels else partway, level)
    return result
