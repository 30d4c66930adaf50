"""The fields and launch shapes that the table's kernels share."""

import struct

import torch
from torch import Tensor

from ..._runtime import Fields, cdiv, gpu
from .._values import HELD_AS, Number, rounded

THREADS, _BLOCKS_PER_MULTIPROCESSOR = 256, 8
HELD = [(dtype,) for dtype in dict.fromkeys(HELD_AS.values())]


def table_fields(header: Tensor, slots: Tensor, rows: Tensor) -> Fields:
    """Return those of ``table.cuh``."""
    return {
        "header": header.data_ptr(), "slots": slots.data_ptr(), "rows": rows.data_ptr(),
        "buckets": slots.shape[0], "width": rows.shape[1],
    }  # fmt: skip


def index_fields(indices: Tensor) -> Fields:
    """Return those of a batch's indices."""
    (dimensions, length), (dimension_stride, index_stride) = indices.shape, indices.stride()
    return {
        "indices": indices.data_ptr(), "index_bytes": indices.itemsize, "dimensions": dimensions,
        "length": length, "dimension_stride": dimension_stride, "index_stride": index_stride,
    }  # fmt: skip


def bits_of(number: Number, dtype: torch.dtype) -> int:
    """Return a number as a field that a kernel reads as ``dtype``."""
    if not dtype.is_floating_point:
        return int(number)
    code = "f" if dtype is torch.float32 else "d"
    return int.from_bytes(struct.pack(code, rounded(number, dtype)), "little", signed=True)


def patch_threads(length: int, width: int) -> int:
    """Count the threads of the 32 × 32 patches that cover a batch."""
    return cdiv(length, 32) * 32 * max(1, cdiv(width, 32))


def blocks_for(threads: int, device: torch.device) -> int:
    """Size a grid-stride loop."""
    return min(cdiv(threads, THREADS), _BLOCKS_PER_MULTIPROCESSOR * gpu.limits(device).multiprocessors)
