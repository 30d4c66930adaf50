"""The product straight from the codes, on int8 Tensor Cores, for few vectors or for float32."""

from typing import NamedTuple

import torch

from ..._runtime import Kernel, cdiv, gpu, kernel_variants, read_table
from .._backend import Product, Sizes
from .._format import SEGMENT
from . import operands, prepare_vectors
from .codebook import HALVES, MAX_WIDTH, code_defines, piece_blocks

_MAX_HALF_VECTORS = 96  # Beyond it, decoding the matrix once for cuBLAS is quicker.
_MAX_SPAN = 8192
_OWN_SEGMENTS = 8  # More of them would take each block longer than a kernel of their own takes.
_FIXED_BYTES = 256 * 32 * 4 + 16 * 32
COLUMN_TILES, HEIGHTS = (0, 1, 2, 4), (32, 64, 256)  # The table has these rows to a multiprocessor.


class Shape(NamedTuple):
    """How the kernel is built and started."""

    threads: int
    row_tiles: int
    depth: int  # items that a warp reads ahead
    staggered: int
    lead: int = 0  # KiB that a block prefetches


def tuned_shape(bits: int, column_tiles: int, rows_each: float) -> Shape:
    """Return the shape for so many rows to a multiprocessor."""
    wanted = bits, column_tiles, next((height for height in HEIGHTS if rows_each <= height), HEIGHTS[-1])
    rows = {(row["bits"], row["column_tiles"], row["height"]): row for row in read_table(__file__)}
    return Shape._make(rows[wanted][name] for name in Shape._fields)


def _variants(
    kinds: list[tuple[torch.dtype, int]], heights: tuple[int, ...], experts: bool = False
) -> list[tuple[object, ...]]:
    cases = [(*kind, tiles, height) for kind in kinds for tiles in COLUMN_TILES for height in heights]
    return [(*case[:3], tuned_shape(*case[1:])._replace(lead=0), experts) for case in cases]


@kernel_variants(
    _variants([(one, 4) for one in (*HALVES, torch.float)], HEIGHTS),
    _variants(prepare_vectors.SAMPLE, (64,)) + _variants([(torch.bfloat16, 4)], (256,), experts=True),
)
def kernel(dtype: torch.dtype, bits: int, column_tiles: int, shape: Shape, experts: bool = False) -> Kernel:
    """It takes so many tiles of 8 digits. With 0, it has one and makes the digits itself.

    ``experts`` is fixed when it compiles, since asking at run time costs a small product 5%.
    """
    return Kernel(
        __file__, "lattice_gemm_int8", ELEMENT=dtype, PIECE=piece_blocks(bits), **code_defines(bits),
        THREADS=shape.threads, ROW_TILES=shape.row_tiles, DEPTH=shape.depth, STAGGERED=shape.staggered,
        COLUMN_TILES=column_tiles or 1, OWN_DIGITS=not column_tiles, EXPERTS=experts,
    )  # fmt: skip


def _has_room(vectors: int, sizes: Sizes) -> bool:
    """Say whether a block can make the digits of so many vectors."""
    columns, segments = vectors * sizes.dtype.itemsize, cdiv(sizes.rotation.width, SEGMENT)
    needed = (columns + 4 * vectors) * segments * SEGMENT + 3 * _FIXED_BYTES // 2
    return columns <= 8 and needed <= gpu.limits(sizes.device).shared_bytes


def is_one_launch(sizes: Sizes) -> bool:
    """Say whether each block had best make its own digits. Experts then take each of their vectors alone."""
    if sizes.experts:
        return 2 * sizes.vectors <= sizes.experts and _has_room(1, sizes)
    return sizes.vectors * cdiv(sizes.rotation.width, SEGMENT) <= _OWN_SEGMENTS and _has_room(
        sizes.vectors, sizes
    )


def _span(sizes: Sizes, batches: int, group_rows: int, most_rows: int) -> int:
    """Return the fewest rows for a block that need no more waves than the most would."""
    multiprocessors = gpu.limits(sizes.device).multiprocessors
    waves = cdiv(batches * operands.count_row_blocks(sizes, most_rows), multiprocessors)
    spans = range(group_rows, most_rows + 1, group_rows)
    return next(
        one for one in spans if batches * operands.count_row_blocks(sizes, one) <= waves * multiprocessors
    )


def bind(sizes: Sizes) -> Product | None:
    """Return None for a product that has to go, or is quicker, through cuBLAS."""
    dtype, device, width = sizes.dtype, sizes.device, sizes.rotation.width
    limits, digits, segments = gpu.limits(device), dtype.itemsize, cdiv(width, SEGMENT)
    is_many = digits == 2 and sizes.vectors > _MAX_HALF_VECTORS and not sizes.experts
    if dtype == torch.float64 or width > MAX_WIDTH or is_many:
        return None
    makes_digits = is_one_launch(sizes) or (sizes.vectors == 1 and _has_room(1, sizes))
    per_batch = min(sizes.vectors, 32 // digits)
    if sizes.experts:
        per_batch = (
            1 if makes_digits else min(32 // digits, max(8 // digits, 2 * sizes.vectors // sizes.experts))
        )
    columns, batches = per_batch * digits, operands.count_batches(sizes, per_batch)
    column_tiles = 0 if makes_digits else 1 if columns <= 8 else 2 if columns <= 16 else 4
    shape = tuned_shape(sizes.bits, column_tiles, sum(sizes.rows) * batches / limits.multiprocessors)
    batch_bytes, group_rows = columns * segments * SEGMENT, 16 * shape.row_tiles
    own_bytes = batch_bytes + per_batch * segments * prepare_vectors.STAGED_SEGMENT_BYTES
    fixed_bytes = _FIXED_BYTES + own_bytes * makes_digits
    most_rows = min(_MAX_SPAN, (limits.shared_bytes - fixed_bytes) // (4 * columns + 8) - 4)
    span = _span(sizes, batches, group_rows, most_rows // group_rows * group_rows)

    common, preparation = operands.vector_fields(sizes, per_batch), None
    if not makes_digits:
        preparation = prepare_vectors.bind(sizes, batches, columns, segments * SEGMENT, common)
    launch = kernel(dtype, sizes.bits, column_tiles, shape._replace(lead=0), bool(sizes.experts)).bind(
        device, batches * operands.count_row_blocks(sizes, span), shape.threads,
        fixed_bytes + 4 * columns * (span + 4) + 8 * span, pdl=limits.capability >= gpu.HOPPER, **common,
        **operands.matrix_fields(sizes, span, 0), span=span, batches=batches, columns=columns,
        batch_bytes=batch_bytes, lead=1024 * shape.lead,
    )  # fmt: skip
    return operands.Chain(sizes, per_batch, preparation, launch)
