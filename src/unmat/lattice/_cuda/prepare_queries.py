"""Rotates queries and writes their digits, for the kernels of ``row_tiles.cuh``."""

import torch

from ..._runtime import FLOAT_TYPES, Kernel, Launch, cdiv, kernel_variants
from .._format import BLOCK, Rotation
from .codebook import code_defines
from .rotate_vectors import rotation_fields


@kernel_variants([(torch.float, 4), (torch.half, 4)], zip(FLOAT_TYPES, (1, 2, 3, 4), strict=True))
def kernel(dtype: torch.dtype, bits: int) -> Kernel:
    return Kernel(__file__, "prepare_queries", ELEMENT=dtype, **code_defines(bits))


def count_steps(rotation: Rotation) -> int:
    """Return how many steps cover a row."""
    return cdiv(rotation.width, BLOCK * kernel(torch.float, 4).constants.STEP_BLOCKS)


def buffer_bytes(padded: int, rotation: Rotation) -> list[int]:
    """Return the sizes of ``digits``, ``terms``, ``rotated`` and ``dealt``, for queries in whole tiles."""
    source = kernel(torch.float, 4).constants
    digits = 2 * BLOCK * source.STEP_BLOCKS * count_steps(rotation)
    return [
        padded * size for size in (digits, source.QUERY_TERMS_BYTES, 8 * rotation.width, 8 * rotation.width)
    ]


def bind(
    dtype: torch.dtype, bits: int, device: torch.device, queries: int, padded: int, rotation: Rotation
) -> Launch:
    """Give each query a thread block."""
    fields = dict(rotation_fields(rotation), queries=queries, steps=count_steps(rotation))
    source = kernel(dtype, bits).constants
    return kernel(dtype, bits).bind(device, padded, source.THREADS, source.SHARED_BYTES, **fields)
