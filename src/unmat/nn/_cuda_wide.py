"""A sketched layer's products as a Hopper kernel each, for any width and few rows."""

import functools
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import linear

from .._runtime import tile_maps
from .._runtime.launch import FLOAT_TYPES, Kernel
from .._runtime.memory import address
from ._tiles import TILE, TILE_BYTES, WARP_ROWS, blocks_at_once

# Fitted on an H100, as the shapes are. Past both, blocks reread so much that L2 is the ceiling.
_FEW_ROWS, _MAX_TILE_PRODUCTS = 32, 2048


class FactorTask(NamedTuple):
    """Mirrors the struct in ``kernels/factor.cu``."""

    x: bytes
    factor: bytes
    y: bytes
    bias: int
    rows: int
    inputs: int
    outputs: int
    overlaps: int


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
        return -(-_tiles(rows) // self.groups) * -(-_tiles(outputs) // self.column_tiles) * self.cluster


@functools.cache
def by_factor(dtype: torch.dtype, shape: Shape, is_second: bool) -> Kernel:
    """Return the kernel of the first or second product, for a half type."""
    defines = {name.upper(): str(value) for name, value in shape._asdict().items()}
    defines |= {"ELEMENT": FLOAT_TYPES[dtype], "SECOND": str(int(is_second))}
    return Kernel("nn/kernels/factor.cu", "multiply_by_factor", (FactorTask,), **defines)


def _tiles(size: int) -> int:
    return -(-size // TILE)


def _first_shape(rows: int, inputs: int, width: int, multiprocessors: int) -> Shape | None:
    tiles, is_deep = _tiles(rows) * _tiles(width), _tiles(inputs) > 16
    if is_deep and 4 * tiles <= blocks_at_once(4, multiprocessors):
        return Shape(1, 1, 4, 12)
    if 2 * tiles > multiprocessors:
        return None
    # Six stages leave room for the second product, which has no other place if this one fills the card.
    return Shape(1, 1, 2, 12 if is_deep and 4 * tiles <= multiprocessors else 6)


def _second_shape(rows: int, width: int, outputs: int, multiprocessors: int) -> Shape | None:
    smallest = Shape(1, 1, 1, 12 if _tiles(width) > 8 else 7)
    shapes = smallest, Shape(2, 1, 1, 9), Shape(1, 2, 1, 9), Shape(2, 2, 1, 7)
    return next((shape for shape in shapes if shape.blocks(rows, outputs) <= multiprocessors), None)


class Step(NamedTuple):
    """One of the two products, and its launch."""

    shape: Shape
    is_second: bool
    sizes: tuple[int, int, int]  # rows, inputs, outputs
    launch: tuple[int, int, int]  # blocks, threads, shared bytes

    @classmethod
    def of(cls, shape: Shape, is_second: bool, rows: int, inputs: int, outputs: int) -> Self:
        """Work out the launch."""
        launch = shape.blocks(rows, outputs), 128 * shape.groups + 64, shape.shared_bytes
        return cls(shape, is_second, (rows, inputs, outputs), launch)

    def start(
        self, x: Tensor, factor: Tensor, bias: Tensor | None, y: Tensor, overlaps: bool = False
    ) -> None:
        """Queue the product. One that ``overlaps`` the first reads its factor and bias before that ends."""
        shape, is_second, (rows, inputs, outputs), launch = self
        device, tile_map = x.device, tile_maps.tile_map
        task = FactorTask(
            tile_map(device, x.data_ptr(), rows, inputs, min(rows, TILE)),
            tile_map(
                device, factor.data_ptr(), *((inputs, outputs) if is_second else (outputs, inputs)), TILE
            ),
            tile_map(device, y.data_ptr(), rows, outputs, WARP_ROWS),
            address(bias),
            rows,
            inputs,
            outputs,
            overlaps,
        )
        by_factor(x.dtype, shape, is_second).launch(device, *launch, task, early=True)


Steps = tuple[Step | None, Step]  # Without a first, cuBLAS takes that product.


def _wins_after_cublas(shape: Shape, rows: int, width: int, outputs: int, multiprocessors: int) -> bool:
    """Enough narrow blocks gain a few percent on whole tiles. On ragged ones they can lose a fifth."""
    has_whole_tiles = rows % (2 * TILE) == width % TILE == 0
    return has_whole_tiles and shape.column_tiles == 1 and 3 * shape.blocks(rows, outputs) >= multiprocessors


def choose_steps(rows: int, inputs: int, outputs: int, width: int, multiprocessors: int) -> Steps | None:
    """Give each block a multiprocessor of its own, or return None for sizes that the kernels lose at."""
    if (shape := _second_shape(rows, width, outputs, multiprocessors)) is None:
        return None
    second = Step.of(shape, True, rows, width, outputs)
    tile_products = _tiles(rows) * _tiles(width) * _tiles(max(inputs, outputs))
    is_small = rows <= _FEW_ROWS or tile_products <= _MAX_TILE_PRODUCTS
    if is_small and (first := _first_shape(rows, inputs, width, multiprocessors)):
        return Step.of(first, False, rows, inputs, width), second
    return (None, second) if _wins_after_cublas(shape, rows, width, outputs, multiprocessors) else None


def multiply(steps: Steps, x: Tensor, down: Tensor, up: Tensor, bias: Tensor | None, y: Tensor) -> None:
    """Write x downᵀ upᵀ + bias to ``y``."""
    first, second = steps
    if first is None:
        second.start(linear(x, down), up, bias, y)
        return
    rows, width, _ = second.sizes
    inner = x.new_empty(rows * width)
    first.start(x, down, None, inner)
    second.start(inner, up, bias, y, overlaps=True)
