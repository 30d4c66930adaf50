"""Rotates vectors and writes their int8 digits, for ``gemm_int8.cu``."""

import torch

from ..._runtime import Fields, Kernel, cdiv, gpu, kernel_variants
from .._backend import Sizes
from .._format import SEGMENT
from .codebook import HALVES, code_defines, piece_blocks
from .preparation import FIXED_BYTES, Preparation, largest_cluster, lay_out

STAGED_SEGMENT_BYTES = 4 * SEGMENT
SAMPLE = list(zip((torch.half, torch.float, torch.half, torch.bfloat16), (1, 2, 3, 4), strict=True))


@kernel_variants(
    usual=[(dtype, 4, 1) for dtype in HALVES], rare=[(*one, cluster) for one in SAMPLE for cluster in (1, 4)]
)
def kernel(dtype: torch.dtype, bits: int, cluster: int) -> Kernel:
    """A cluster of blocks takes each vector."""
    defines = dict(code_defines(bits), ELEMENT=dtype, PIECE=piece_blocks(bits), CLUSTER=cluster)
    return Kernel(__file__, "prepare_vectors", cluster > 1, **defines)


def _cluster(limits: gpu.Limits, vectors: int, segments: int) -> int:
    """The product's blocks cannot run beside these, so half of the card is left for them to start on."""
    most = min(segments, limits.multiprocessors // 2 // vectors)
    return largest_cluster(most) if limits.capability == gpu.HOPPER else 1


def _spreading_bytes(limits: gpu.Limits, blocks: int) -> int:
    """Return the shared memory that leaves a multiprocessor room for only its share of a few blocks.

    With programmatic dependent launch, they would otherwise crowd onto those that the last kernel left idle.
    """
    share = cdiv(blocks, limits.multiprocessors)
    return 0 if limits.capability < gpu.HOPPER or share > 2 else limits.shared_bytes // (share + 1) + 1024


def bind(sizes: Sizes, batches: int, columns: int, length: int, fields: Fields) -> Preparation:
    """Share out the vectors. A batch has so many ``columns`` of digits, each of this ``length``."""
    limits, vectors, segments = gpu.limits(sizes.device), fields["vectors"], cdiv(length, SEGMENT)
    cluster = _cluster(limits, vectors, segments)
    blocks, share = cluster * vectors, cdiv(segments, cluster)
    threads = min(1024, 128 * share)  # a warp for each run
    (places, end), shared_bytes = (
        lay_out(sizes, batches * columns, length),
        FIXED_BYTES + STAGED_SEGMENT_BYTES * share,
    )
    if shared_bytes > limits.shared_bytes:
        shared_bytes, places["stage"] = FIXED_BYTES, end
        end += STAGED_SEGMENT_BYTES * segments * vectors
    launch = kernel(sizes.dtype, sizes.bits, cluster).bind(
        sizes.device, blocks, threads, max(shared_bytes, _spreading_bytes(limits, blocks)),
        pdl=limits.capability >= gpu.HOPPER, **fields, columns=columns, length=length,
    )  # fmt: skip
    return Preparation(launch, places, end)
