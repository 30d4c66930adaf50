"""Rotates half-precision vectors and writes their int8 digits, for ``gemm_sm90.cu``."""

import torch

from ..._runtime import Fields, Kernel, cdiv, gpu, kernel_variants, next_power_of_two
from .._backend import Sizes
from .._format import SEGMENT
from .codebook import HALVES, code_defines
from .preparation import CLUSTERS, FIXED_BYTES, Preparation, largest_cluster, lay_out

_FEW_WARPS = 4  # One for each scheduler, so that more blocks would only add their messages.
_RESIDENT_WARPS = 40  # that a multiprocessor has registers for


@kernel_variants([(dtype, 4, size) for dtype in HALVES for size in CLUSTERS], [(HALVES[1], 3, 1)])
def kernel(dtype: torch.dtype, bits: int, cluster: int) -> Kernel:
    """A cluster of blocks takes each vector."""
    defines = dict(code_defines(bits), ELEMENT=dtype, PIECE=4, CLUSTER=cluster)
    return Kernel(__file__, "prepare_tiles", **defines).with_most_shared()


def _cluster(multiprocessors: int, vectors: int, segments: int, most_warps: int) -> int:
    useful = min(next_power_of_two(cdiv(segments, _FEW_WARPS)), multiprocessors // vectors)
    return max(largest_cluster(useful), next_power_of_two(cdiv(segments, most_warps)))


def _spreading_warps(multiprocessors: int, blocks: int, most_warps: int) -> int:
    """Return the warps that leave a multiprocessor room for only its share of the blocks, busy or not.

    With programmatic dependent launch, small blocks would crowd onto those that the last kernel left first.
    """
    return min(most_warps, _RESIDENT_WARPS // cdiv(blocks, multiprocessors))


def bind(sizes: Sizes, batches: int, columns: int, length: int, fields: Fields) -> Preparation:
    """Share out the vectors. A batch has so many ``columns`` of digits, each of this ``length``."""
    vectors, segments = fields["vectors"], cdiv(length, SEGMENT)
    multiprocessors, source = (
        gpu.limits(sizes.device).multiprocessors,
        kernel(sizes.dtype, sizes.bits, 1).constants,
    )
    cluster = _cluster(multiprocessors, vectors, segments, source.MAX_WARPS)
    blocks, busy_warps = cluster * vectors, cdiv(segments, cluster)
    warps = max(busy_warps, _spreading_warps(multiprocessors, blocks, source.MAX_WARPS))
    launch = kernel(sizes.dtype, sizes.bits, cluster).bind(
        sizes.device, blocks, 32 * warps, FIXED_BYTES + source.TURNING_BYTES * busy_warps, pdl=True,
        **fields, columns=columns, length=length,
    )  # fmt: skip
    return Preparation(launch, *lay_out(sizes, batches * columns, length))
