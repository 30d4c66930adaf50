"""The product straight from the codes, on int8 Tensor Cores, for few vectors or for float32."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.batches import as_vectors
from ..._runtime import Kernel, address, allocator, cdiv, gpu, kernel_variants, read_table
from .._backend import Product, Sizes
from .._format import SEGMENT
from . import prepare_vectors
from .codebook import HALVES, code_defines, piece_blocks
from .rotate_vectors import rotation_fields

_MAX_WIDTH = 120_000  # Beyond it, a sum could overflow 32 bits.
_MAX_HALF_VECTORS = 96  # Beyond it, decoding the matrix once for cuBLAS is quicker.
_MAX_SPAN = 8192
_OWN_SEGMENTS = 8  # More of them would take each block longer than a kernel of their own takes.
_FIXED_BYTES, _PAIR_BYTES = 256 * 32 * 4 + 16 * 32, 16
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


def _variants(kinds: list[tuple[torch.dtype, int]], heights: tuple[int, ...]) -> list[tuple[object, ...]]:
    cases = [(*kind, tiles, height) for kind in kinds for tiles in COLUMN_TILES for height in heights]
    return [(*case[:3], tuned_shape(*case[1:])._replace(lead=0)) for case in cases]


@kernel_variants(
    _variants([(one, 4) for one in (*HALVES, torch.float)], HEIGHTS), _variants(prepare_vectors.SAMPLE, (64,))
)
def kernel(dtype: torch.dtype, bits: int, column_tiles: int, shape: Shape) -> Kernel:
    """It takes so many tiles of 8 digits. With 0, it has one and makes the digits itself."""
    return Kernel(
        __file__, "lattice_gemm_int8", ELEMENT=dtype, PIECE=piece_blocks(bits), **code_defines(bits),
        THREADS=shape.threads, ROW_TILES=shape.row_tiles, DEPTH=shape.depth, STAGGERED=shape.staggered,
        COLUMN_TILES=column_tiles or 1, OWN_DIGITS=not column_tiles,
    )  # fmt: skip


def _column_tiles(vectors: int, columns: int, segments: int, shared_bytes: int) -> int:
    has_room = (columns + 4 * vectors) * segments * SEGMENT + 3 * _FIXED_BYTES // 2 <= shared_bytes
    if columns <= 8 and has_room and (vectors == 1 or vectors * segments <= _OWN_SEGMENTS):
        return 0
    return 1 if columns <= 8 else 2 if columns <= 16 else 4


def bind(sizes: Sizes) -> Product | None:
    """Return None for a product that has to go, or is quicker, through cuBLAS."""
    batch_shape, vectors, rows, bits, dtype, rotation, device = sizes
    limits, digits, segments = gpu.limits(device), dtype.itemsize, cdiv(rotation.width, SEGMENT)
    if dtype == torch.float64 or rotation.width > _MAX_WIDTH or (digits == 2 and vectors > _MAX_HALF_VECTORS):
        return None
    column_tiles = _column_tiles(vectors, vectors * digits, segments, limits.shared_bytes)
    columns = min(vectors * digits, 32)
    batches, batch_bytes = cdiv(vectors * digits, columns), columns * segments * SEGMENT
    shape = tuned_shape(bits, column_tiles, rows * batches / limits.multiprocessors)
    fixed_bytes = _FIXED_BYTES + (
        0 if column_tiles else batch_bytes + vectors * segments * prepare_vectors.STAGED_SEGMENT_BYTES
    )
    group_rows = 16 * shape.row_tiles
    most_groups = min(_MAX_SPAN, (limits.shared_bytes - fixed_bytes) // (4 * columns + 8) - 4) // group_rows
    groups = cdiv(rows, group_rows)
    waves = cdiv(batches * cdiv(groups, most_groups), limits.multiprocessors)
    span = group_rows * cdiv(groups, waves * limits.multiprocessors // batches)

    common = dict(rotation_fields(rotation), vectors=vectors, columns=columns)
    common.update(batch_pairs=batch_bytes // _PAIR_BYTES, pdl=limits.capability >= gpu.HOPPER)
    first = prepare_vectors.bind(sizes, batches * batch_bytes, **common) if column_tiles else None
    launch = kernel(dtype, bits, column_tiles, shape._replace(lead=0)).bind(
        device, batches * cdiv(rows, span), shape.threads, fixed_bytes + 4 * columns * (span + 4) + 8 * span,
        **common, rows=rows, span=span, batches=batches, lead=1024 * shape.lead,
    )  # fmt: skip
    new_result = allocator((*batch_shape, rows), dtype, device)
    new_scratch = allocator([first.scratch_bytes if first else 0], torch.uint8, device)

    def multiply(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        (x, stride), y, digits, summaries = as_vectors(x), new_result(), 0, 0
        if first is not None:
            scratch = new_scratch()
            summaries = (digits := scratch.data_ptr()) + first.summaries_at
            stage = first.stage_at and digits + first.stage_at
            first.launch(x=x.data_ptr(), x_stride=stride, digits=digits, summaries=summaries, stage=stage)
        launch.queue({
            "x": x.data_ptr(), "x_stride": stride, "digits": digits, "summaries": summaries,
            "codes": codes.data_ptr(), "scales": scales.data_ptr(), "bias": address(bias), "y": y.data_ptr(),
        })  # fmt: skip
        return y

    return multiply
