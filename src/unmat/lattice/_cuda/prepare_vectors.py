"""Rotates vectors and writes their int8 digits, for the products."""

from typing import NamedTuple

import torch

from ..._runtime import Fields, Kernel, Launch, cdiv, gpu, kernel_variants
from .._backend import Sizes
from .._format import SEGMENT
from .codebook import HALVES, code_defines, piece_blocks

STAGED_SEGMENT_BYTES, _TERM_BYTES, _FIXED_BYTES = 4 * SEGMENT, 16, 256
SAMPLE = list(zip((torch.half, torch.float, torch.half, torch.bfloat16), (1, 2, 3, 4), strict=True))


class Preparation(NamedTuple):
    """The launch, and where its fields lie in the scratch."""

    launch: Launch
    places: dict[str, int]
    scratch_bytes: int


@kernel_variants(
    usual=[
        (dtype, 4, *kind)
        for dtype in HALVES
        for kind in ((False, 1), *((True, size) for size in (1, 2, 4, 8)))
    ],
    rare=[(*one, False, cluster) for one in SAMPLE for cluster in (1, 4)],
)
def kernel(dtype: torch.dtype, bits: int, tiled: bool, cluster: int) -> Kernel:
    """A cluster of blocks takes each vector. The ``tiled`` layout is that of ``gemm_sm90.cu``."""
    defines = dict(code_defines(bits), ELEMENT=dtype, PIECE=piece_blocks(bits), TILED=tiled, CLUSTER=cluster)
    return Kernel(__file__, "prepare_vectors", tiled or cluster > 1, **defines).with_most_shared(tiled)


def _cluster(limits: gpu.Limits, vectors: int, segments: int, tiled: bool) -> int:
    """``gemm_int8.cu``'s blocks cannot run beside these, so half of the card is left for them to start on."""
    blocks = limits.multiprocessors // (1 if tiled else 2)
    most = min(segments, blocks // vectors) if limits.capability == gpu.HOPPER else 1
    return next((size for size in (8, 4, 2) if size <= most), 1)


def _spreading_bytes(limits: gpu.Limits, blocks: int) -> int:
    """Return the shared memory that leaves a multiprocessor room for only its share of a few blocks.

    With programmatic dependent launch, they would otherwise crowd onto those that the last kernel left idle.
    """
    share = cdiv(blocks, limits.multiprocessors)
    return 0 if limits.capability < gpu.HOPPER or share > 2 else limits.shared_bytes // (share + 1) + 1024


def bind(sizes: Sizes, tiled: bool, batches: int, columns: int, length: int, fields: Fields) -> Preparation:
    """Share out the vectors. A batch has so many ``columns`` of digits, each of this ``length``."""
    limits, vectors, segments = gpu.limits(sizes.device), fields["vectors"], cdiv(length, SEGMENT)
    cluster = _cluster(limits, vectors, segments, tiled)
    blocks, share = cluster * vectors, cdiv(segments, cluster)
    threads = min(512 if tiled else 1024, 128 * share)  # a warp for each run
    shared_bytes, places = _FIXED_BYTES + STAGED_SEGMENT_BYTES * share, {"digits": 0}
    places["terms"] = batches * columns * length
    end = places["terms"] + _TERM_BYTES * batches * columns // sizes.dtype.itemsize
    if shared_bytes > limits.shared_bytes:
        shared_bytes, places["stage"], end = (
            _FIXED_BYTES,
            end,
            end + STAGED_SEGMENT_BYTES * segments * vectors,
        )
    shared_bytes = shared_bytes if tiled else max(shared_bytes, _spreading_bytes(limits, blocks))
    launch = kernel(sizes.dtype, sizes.bits, tiled, cluster).bind(
        sizes.device, blocks, threads, shared_bytes, pdl=limits.capability >= gpu.HOPPER, **fields,
        columns=columns, length=length,
    )  # fmt: skip
    return Preparation(launch, places, end)
