"""Tensor maps, which describe matrices to Hopper's Tensor Memory Accelerator (``ptx/tma.cuh``)."""

import ctypes
import functools

import torch

from .gpu import in_context
from .nvrtc import checked, cuda_binding


# A map is made of its arguments alone, so it never goes stale, and the allocator repeats its addresses.
@functools.lru_cache(maxsize=4096)
def tensor_map(device: torch.device, address: int, rows: int, columns: int, tile_rows: int) -> bytes:
    """Describe a contiguous 16-bit matrix with aligned rows, moved ``tile_rows`` × 64 at a time."""
    driver = cuda_binding("driver")
    long, short = driver.cuuint64_t, driver.cuuint32_t
    with in_context(device):
        encoded = driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, address,
            [long(columns), long(rows)], [long(2 * columns)], [short(64), short(tile_rows)], [short(1)] * 2,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )  # fmt: skip
    return ctypes.string_at(checked(encoded).getPtr(), 128)
