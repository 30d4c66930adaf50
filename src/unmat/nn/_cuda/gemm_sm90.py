"""A sketched layer's products as a Hopper kernel each, for any width and few rows."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..._runtime import Kernel, allocator, cdiv, gpu, kernel_variants, tma
from .pipeline import TILE, TILE_BYTES, WARP_ROWS, Products, Sizes, blocks_at_once

# Fitted on an H100, as the shapes are. Past both, blocks reread so much that L2 is the ceiling.
_FEW_ROWS, _MAX_TILE_PRODUCTS = 32, 2048


class Shape(NamedTuple):
    """A block's tiles down and across, the blocks that share their depth, and the stages of its copies."""

    groups: int
    column_tiles: int
    cluster: int
    stages: int

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's ``Shared``."""
        sums = 2 * TILE_BYTES * self.groups * self.column_tiles * (self.cluster - 1) // self.cluster
        return self.stages * ((self.groups + self.column_tiles) * TILE_BYTES + 16) + sums + 16

    def blocks(self, rows: int, outputs: int) -> int:
        """Return how many a product takes."""
        return cdiv(_tiles(rows), self.groups) * cdiv(_tiles(outputs), self.column_tiles) * self.cluster


_FIRSTS = Shape(1, 1, 4, 12), Shape(1, 1, 2, 12), Shape(1, 1, 2, 6)
_SECONDS = Shape(1, 1, 1, 12), Shape(1, 1, 1, 7), Shape(2, 1, 1, 9), Shape(1, 2, 1, 9), Shape(2, 2, 1, 7)


@kernel_variants(
    [(one, shape, shape in _SECONDS) for one in (torch.half, torch.bfloat16) for shape in _FIRSTS + _SECONDS]
)
def kernel(dtype: torch.dtype, shape: Shape, is_second: bool) -> Kernel:
    defines = {name.upper(): value for name, value in shape._asdict().items()}
    return Kernel(__file__, "gemm_sm90", ELEMENT=dtype, SECOND=is_second, **defines)


def _tiles(size: int) -> int:
    return cdiv(size, TILE)


def _first_shape(rows: int, inputs: int, width: int, multiprocessors: int) -> Shape | None:
    tiles, is_deep = _tiles(rows) * _tiles(width), _tiles(inputs) > 16
    if is_deep and 4 * tiles <= blocks_at_once(4, multiprocessors):
        return Shape(1, 1, 4, 12)
    if 2 * tiles > multiprocessors:
        return None
    # Six stages leave room for the second product, which has no other place if this one fills the card.
    return Shape(1, 1, 2, 12 if is_deep and 4 * tiles <= multiprocessors else 6)


def _second_shape(rows: int, width: int, outputs: int, multiprocessors: int) -> Shape | None:
    shapes = _SECONDS[_tiles(width) <= 8], *_SECONDS[2:]
    return next((shape for shape in shapes if shape.blocks(rows, outputs) <= multiprocessors), None)


def _bind_one(shape: Shape, is_second: bool, sizes: Sizes) -> Callable[[int, int, int, int], None]:
    rows, device = sizes.rows, sizes.device
    inputs, outputs = (sizes.width, sizes.outputs) if is_second else (sizes.inputs, sizes.width)
    length, grid = outputs if is_second else inputs, (shape.blocks(rows, outputs), 128 * shape.groups + 64)
    fields = dict(rows=rows, inputs=inputs, outputs=outputs)
    launch = kernel(sizes.dtype, shape, is_second).bind(device, *grid, shape.shared_bytes, pdl=True, **fields)
    return lambda x, factor, bias, y: launch(
        x=tma.tensor_map(device, x, rows, inputs, min(rows, TILE)),
        factor=tma.tensor_map(device, factor, sizes.width, length, TILE),
        y=tma.tensor_map(device, y, rows, outputs, WARP_ROWS),
        bias=bias,
    )


def bind(sizes: Sizes) -> Products | None:
    """Give each block a multiprocessor of its own, or return None for sizes that the kernels lose at."""
    (rows, inputs, width, outputs, _, device), tile_products = sizes, _tiles(sizes.rows) * _tiles(sizes.width)
    first_shape = _first_shape(rows, inputs, width, gpu.limits(device).multiprocessors)
    second_shape = _second_shape(rows, width, outputs, gpu.limits(device).multiprocessors)
    is_small = rows <= _FEW_ROWS or tile_products * _tiles(max(inputs, outputs)) <= _MAX_TILE_PRODUCTS
    if not (is_small and first_shape and second_shape):
        return None
    first, second = _bind_one(first_shape, False, sizes), _bind_one(second_shape, True, sizes)
    new_inner = allocator([rows * width], sizes.dtype, device)

    def multiply(x: int, down: int, up: int, bias: int, y: int) -> None:
        inner = new_inner()
        first(x, down, 0, inner.data_ptr())
        second(inner.data_ptr(), up, bias, y)

    return multiply
