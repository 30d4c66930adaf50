"""The product with half-precision vectors on Hopper, which decodes into wgmma's registers."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime import Kernel, cdiv, gpu, kernel_variants, read_table, tma
from .._backend import Product, Sizes
from .._format import BLOCK
from . import operands, prepare_tiles_sm90
from .codebook import HALVES, MAX_WIDTH, code_defines

STEP, _CLUSTER, _WARP_ROWS, _THREADS = 256, 2, 16, 384
_MAX_VECTORS = 2048  # For more, decoding the matrix once for cuBLAS is quicker.
_MAX_ROWS, _DIGIT_RING_BYTES = 2**30, 80 * 1024
_LEAD_BYTES = 40 * 1024  # of a block. More would hold up the reads of x.


class Shape(NamedTuple):
    """A tile. If it has only 64 rows, the block's two warpgroups are teams that share its steps."""

    vectors: int
    rows: int

    @property
    def teams(self) -> int:
        """Those of a block."""
        return 128 // self.rows


SHAPES = [*(Shape(vectors, rows) for vectors in (8, 16, 32, 64) for rows in (64, 128)), Shape(128, 128)]


@kernel_variants(
    [(one, 4, shape.vectors) for one in HALVES for shape in SHAPES],
    [(HALVES[1], bits, vectors) for bits, vectors in ((1, 8), (2, 32), (3, 128))],
)
def kernel(dtype: torch.dtype, bits: int, vectors: int) -> Kernel:
    return Kernel(
        __file__, "lattice_gemm_sm90", ELEMENT=dtype, COLUMNS=2 * vectors, STAGE_HALVES=1 + (vectors <= 32),
        THREADS=256, PIECE=4, CLUSTER=_CLUSTER, **code_defines(bits),
    ).with_most_shared()  # fmt: skip


def _tiles(sizes: Sizes, shape: Shape) -> int:
    """With experts, it is the number if a router spreads its tokens evenly."""
    batches = cdiv(sizes.vectors, shape.vectors)
    if sizes.experts:
        batches = min(sizes.vectors, max(sizes.experts, batches + sizes.experts // 2))
    return batches * operands.count_row_blocks(sizes, shape.rows)


def quickest_shape(sizes: Sizes, blocks: int) -> Shape:
    """Choose by the table of how long a step takes, and the end of a tile that is whole or shared."""
    table = {
        Shape(row["vectors"], row["rows"]): row for row in read_table(__file__) if row["bits"] == sizes.bits
    }
    steps = cdiv(sizes.rotation.width, STEP)

    def nanoseconds(shape: Shape) -> float:
        (whole, shared), times = divmod(cdiv(2 * _tiles(sizes, shape), blocks), 2), table[shape]
        if shape.teams > 1 and (whole + shared > 1 or sizes.experts):
            return math.inf
        own_steps = whole * cdiv(steps, shape.teams) + shared * cdiv(steps, 2 * shape.teams)
        return own_steps * times["step"] + whole * times["whole"] + shared * times["shared"]

    return min(SHAPES, key=nanoseconds)


def bind(sizes: Sizes) -> Product | None:
    """Return None for a product that is not for this kernel."""
    device, width, stacked = sizes.device, sizes.rotation.width, max(1, sizes.experts)
    row_bytes, steps = width // BLOCK * sizes.bits, cdiv(width, STEP)
    if not (gpu.is_hopper(device) and sizes.dtype in HALVES) or width > MAX_WIDTH or row_bytes % 16:
        return None
    if sizes.vectors > _MAX_VECTORS * stacked or sum(sizes.rows) * stacked >= _MAX_ROWS:
        return None
    # Spare blocks keep the next product's preparation from crowding onto idle multiprocessors.
    blocks = gpu.limits(device).multiprocessors // _CLUSTER * _CLUSTER
    shape = quickest_shape(sizes, blocks)
    built, batches = (
        kernel(sizes.dtype, sizes.bits, shape.vectors),
        operands.count_batches(sizes, shape.vectors),
    )
    common, digit_bytes = (
        operands.vector_fields(sizes, shape.vectors),
        shape.teams * built.constants.DIGIT_BYTES,
    )
    is_widest = shape.vectors == 128  # Its blocks start only once the digits are made.
    digit_stages = (
        4 if is_widest else min(built.constants.MAX_STAGES, max(3, _DIGIT_RING_BYTES // digit_bytes))
    )
    launch = built.bind(
        device, blocks, _THREADS, built.constants.DIGITS_AT + digit_stages * digit_bytes, pdl=True,
        **common, **operands.matrix_fields(sizes, shape.rows, b""), blocks=blocks, batches=batches,
        row_blocks=operands.count_row_blocks(sizes, shape.rows), steps=steps,
        team_warps=shape.rows // _WARP_ROWS, teams=shape.teams, digit_stages=digit_stages,
        lead=0 if is_widest else cdiv(_LEAD_BYTES, 4096 * sizes.bits),
    )  # fmt: skip
    preparation = prepare_tiles_sm90.bind(sizes, batches, 2 * shape.vectors, steps * STEP, common)

    def tensor_map(codes: Tensor) -> bytes:
        return tma.tensor_map(device, codes.data_ptr(), codes.shape[0], row_bytes // 2, shape.rows)

    return operands.Chain(sizes, shape.vectors, preparation, launch, tensor_map)
