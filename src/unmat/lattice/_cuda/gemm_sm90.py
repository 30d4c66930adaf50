"""The product with many half-precision vectors on Hopper, which decodes into wgmma's registers."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.batches import as_vectors
from ..._runtime import Kernel, address, allocator, cdiv, gpu, kernel_variants, read_table
from .._backend import Product, Sizes
from .._format import BLOCK
from . import arrange_sm90
from .codebook import HALVES, code_defines

TILE, _PIECE = 64, 4  # A lane takes a piece of adjacent blocks of a row at once.
_TILE_BYTES, _CODEBOOK_BYTES = 2 * TILE * TILE, 256 * 32 * 4
# For fewer, their digits are quicker. For more, so is decoding the matrix once for cuBLAS.
_VECTORS, _MAX_WIDTH = range(33, 2049), 2**30


class Shape(NamedTuple):
    """How the kernel is built."""

    threads: int
    splits: int  # parts of a row, each of which has two threads
    column_tiles: int  # of 64 vectors
    stages: int

    @property
    def rows(self) -> int:
        """The rows of a block."""
        return self.threads // self.splits // 2


# Each takes over half of the shared memory, for the reason in ``spreading_bytes``.
SHAPES = [Shape(512, 4, 1, 6), Shape(512, 2, 1, 8), Shape(512, 1, 1, 16)]
SHAPES += [Shape(256, 2, 2, 6), Shape(256, 1, 2, 8), Shape(256, 1, 4, 6)]


@kernel_variants(
    [(one, 4, shape) for one in HALVES for shape in SHAPES], [(HALVES[1], 3, shape) for shape in SHAPES]
)
def kernel(dtype: torch.dtype, bits: int, shape: Shape) -> Kernel:
    defines = {name.upper(): value for name, value in shape._asdict().items()} | code_defines(bits)
    return Kernel(__file__, "lattice_gemm_sm90", ELEMENT=dtype, PIECE=_PIECE, DEPTH=2, **defines)


def quickest_shape(sizes: Sizes, multiprocessors: int) -> Shape:
    """Choose by the table of how long one wave of blocks takes."""
    table = [row for row in read_table(__file__) if row["bits"] == sizes.bits]
    waves = {(row["rows"], row["vectors"]): row["nanoseconds"] for row in table}

    def time(shape: Shape) -> int:
        blocks = cdiv(sizes.rows, shape.rows) * cdiv(sizes.vectors, TILE * shape.column_tiles)
        return cdiv(blocks, multiprocessors) * waves[shape.rows, TILE * shape.column_tiles]

    return min(SHAPES, key=time)


def bind(sizes: Sizes) -> Product | None:
    """Return None for a product that is not for this kernel."""
    batch_shape, vectors, rows, bits, dtype, rotation, device = sizes
    if not (gpu.is_hopper(device) and dtype in HALVES and vectors in _VECTORS) or rotation.width > _MAX_WIDTH:
        return None
    shape, k_tiles = quickest_shape(sizes, gpu.limits(device).multiprocessors), 2 * cdiv(rotation.width, 128)
    down, across = cdiv(rows, shape.rows), cdiv(vectors, TILE * shape.column_tiles)
    arrange = arrange_sm90.bind(sizes, k_tiles, shape.column_tiles)
    stage_bytes = shape.column_tiles * _TILE_BYTES
    shared_bytes = _CODEBOOK_BYTES + shape.splits * shape.stages * (stage_bytes + 16)
    launch = kernel(dtype, bits, shape).bind(
        device, down * across, shape.threads, shared_bytes, pdl=True,
        vectors=vectors, rows=rows, pieces=rotation.width // BLOCK // _PIECE, row_blocks=down,
    )  # fmt: skip
    new_result, tile_bytes = allocator((*batch_shape, rows), dtype, device), across * k_tiles * stage_bytes
    new_scratch = allocator([tile_bytes + 4 * vectors], torch.uint8, device)

    def multiply(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        (x, stride), y, scratch = as_vectors(x), new_result(), new_scratch()
        units = (tiles := scratch.data_ptr()) + tile_bytes
        arrange(x=x.data_ptr(), x_stride=stride, tiles=tiles, units=units)
        launch.queue({
            "tiles": tiles, "units": units, "codes": codes.data_ptr(), "scales": scales.data_ptr(),
            "bias": address(bias), "y": y.data_ptr(),
        })  # fmt: skip
        return y

    return multiply
