"""Rotates vectors and writes their int8 digits, for ``gemm_int8.cu``."""

from typing import Any, NamedTuple

import torch

from ..._runtime import Kernel, Launch, cdiv, gpu, kernel_variants, next_power_of_two
from .._backend import Sizes
from .._format import SEGMENT
from .codebook import HALVES, code_defines, piece_blocks, spreading_bytes

STAGED_SEGMENT_BYTES, _SUMMARY_BYTES, _FIXED_BYTES = 4 * SEGMENT, 32, 256
SAMPLE = list(zip((torch.half, torch.float, torch.half, torch.bfloat16), (1, 2, 3, 4), strict=True))


class Preparation(NamedTuple):
    """The launch. In its scratch, the summaries and any stage follow the digits."""

    launch: Launch
    summaries_at: int
    stage_at: int  # or 0, if the stage is in shared memory
    scratch_bytes: int


@kernel_variants(
    usual=[
        (dtype, 4, *shape)
        for dtype in HALVES
        for shape in ((4, 128), (4, 256), (8, 128), (1, 512), (1, 1024))
    ],
    rare=[(*one, *shape) for one in SAMPLE for shape in ((1, 1024), (4, 256))],
)
def kernel(dtype: torch.dtype, bits: int, cluster: int, threads: int) -> Kernel:
    """A cluster of blocks takes each vector."""
    defines = dict(code_defines(bits), ELEMENT=dtype, PIECE=piece_blocks(bits))
    return Kernel(__file__, "prepare_vectors", cluster > 1, CLUSTER=cluster, THREADS=threads, **defines)


def _cluster(limits: gpu.Limits, vectors: int, segments: int) -> int:
    """Half of the card is left for the product's blocks to start on."""
    most = min(segments, limits.multiprocessors // (2 * vectors)) if limits.capability == gpu.HOPPER else 1
    return next((size for size in (8, 4, 2) if size <= most), 1)


def bind(sizes: Sizes, digit_bytes: int, **fields: Any) -> Preparation:
    """Share out the vectors."""
    limits, vectors, segments = gpu.limits(sizes.device), sizes.vectors, cdiv(sizes.rotation.width, SEGMENT)
    cluster = _cluster(limits, vectors, segments)
    blocks, share = cluster * vectors, cdiv(segments, cluster)
    threads = min(1024, 128 * next_power_of_two(share))  # a warp for each run
    shared_bytes, stage_at = _FIXED_BYTES + STAGED_SEGMENT_BYTES * share, 0
    end = digit_bytes + _SUMMARY_BYTES * vectors
    if shared_bytes > limits.shared_bytes:
        shared_bytes, stage_at, end = _FIXED_BYTES, end, end + STAGED_SEGMENT_BYTES * segments * vectors
    shape = blocks, threads, max(shared_bytes, spreading_bytes(limits, blocks))
    launch = kernel(sizes.dtype, sizes.bits, cluster, threads).bind(sizes.device, *shape, **fields)
    return Preparation(launch, digit_bytes, stage_at, end)
