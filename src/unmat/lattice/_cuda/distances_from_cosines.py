"""Turns a search's cosines into distances."""

from torch import Tensor

from ..._runtime import Kernel, cdiv, kernel_variants
from .._format import Rotation
from ..reference import CANCELLATION
from .codebook import code_defines
from .rotate_vectors import rotate


@kernel_variants([(4,)], [(1,)])
def kernel(bits: int) -> Kernel:
    return Kernel(__file__, "distances_from_cosines", **code_defines(bits))


def distances(
    cosines: Tensor, units: Tensor, query_lengths: Tensor, codes: Tensor, scales: Tensor,
    lengths: Tensor, rotation: Rotation, is_cosine: bool,
) -> Tensor:  # fmt: skip
    (queries, rows), (_, blocks, bits) = cosines.shape, codes.shape
    result, rotated = cosines.new_empty(queries, rows), rotate(units, rotation)
    source = kernel(bits).constants
    grid = cdiv(rows, source.THREADS) * cdiv(queries, source.QUERIES)
    kernel(bits).bind(codes.device, grid, source.THREADS, is_cosine=is_cosine)(
        cosines=cosines.data_ptr(), distances=result.data_ptr(), cancellation=CANCELLATION,
        queries=queries, rotated=rotated.data_ptr(), query_lengths=query_lengths.data_ptr(), blocks=blocks,
        rows=rows, codes=codes.data_ptr(), scales=scales.data_ptr(), row_lengths=lengths.data_ptr(),
    )  # fmt: skip
    return result
