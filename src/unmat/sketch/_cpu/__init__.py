"""The products on a CPU, a strip of columns at a time. Importing this module imports Numba."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..._core.batches import any_batch
from ..._runtime import cdiv, product_dtype, without_autocast
from ..._runtime.cpu import run_in_threads
from .._layout import (
    GAUSSIAN,
    HIGH_STREAM,
    RADEMACHER,
    SEED_AT,
    SPARSE_SIGN,
    SRHT,
    Layout,
    Product,
    normal_quantiles,
)
from . import loops as loops

_CPU = torch.device("cpu")
_TILE_ENTRIES, _TILE_ROWS = 2**19, 1024  # A tile is still in cache when the product reads it.
_SPARSE_COLUMNS = 4096
_MIN_BLOCK_BITS = 12


class _Strips(Protocol):
    """A matrix cut at the multiples of ``columns``. ``x`` [B, n] holds part of one strip, from ``first``."""

    columns: int

    def project(self, x: Tensor, y: Tensor, first: int) -> None:
        """Add the product of these columns with ``x`` to ``y``."""

    def lift(self, x: Tensor, y: Tensor, first: int) -> None:
        """Write the product of their transpose with ``y`` to ``x``."""


def _empty(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=_CPU)


@functools.cache
def _signs_of_bytes() -> Any:
    return (1 - 2 * (np.arange(256)[:, None] >> np.arange(8) & 1)).astype(np.float32)


class _Dense:
    """Writes a tile of the matrix, and leaves the product to BLAS."""

    def __init__(self, seed: int, layout: Layout, dtype: torch.dtype) -> None:
        self.seed, self.layout, self.dtype = seed, layout, dtype
        self.rows = min(layout.sketch_dim, _TILE_ROWS)
        self.columns = _TILE_ENTRIES // max(self.rows, 64) // 8 * 8
        if layout.kind == GAUSSIAN:
            self.side, self.fill, self.values = 2, loops.fill_gaussian, normal_quantiles(_CPU).numpy()
        else:
            self.side, self.fill, self.values = 8, loops.fill_rademacher, _signs_of_bytes()

    def _transposed_tiles(self, first: int, count: int) -> Iterator[tuple[slice, Tensor]]:
        side, skip, height = self.side, first % self.side, self.layout.sketch_dim
        across, down = cdiv(skip + count, side), cdiv(self.rows, side)
        tile = _empty(self.dtype, across * side, down * side)
        for top in range(0, height, self.rows):
            rows = min(self.rows, height - top)
            keys = loops.stream_keys(self.seed, self.layout.kind, top // side, cdiv(rows, side))
            task = functools.partial(self.fill, tile.numpy(), keys, first // side, self.values)
            run_in_threads(task, across, len(keys))
            yield slice(top, top + rows), tile[skip : skip + count, :rows]

    def project(self, x: Tensor, y: Tensor, first: int) -> None:
        for rows, tile in self._transposed_tiles(first, x.shape[1]):
            y[:, rows].addmm_(x, tile, alpha=self.layout.scale)

    def lift(self, x: Tensor, y: Tensor, first: int) -> None:
        for rows, tile in self._transposed_tiles(first, x.shape[1]):
            x.addmm_(y[:, rows], tile.T, beta=rows.start > 0, alpha=self.layout.scale)


class _Sparse:
    """Lists a strip's entries once, for all the vectors."""

    columns = _SPARSE_COLUMNS

    def __init__(self, seed: int, layout: Layout, dtype: torch.dtype) -> None:
        self.layout, self.dtype = layout, dtype
        self.keys = loops.stream_keys(seed, layout.kind, 0, layout.nonzeros)

    def _run(self, loop: Callable[..., None], x: Tensor, y: Tensor, first: int) -> None:
        shape = x.shape[1], len(self.keys)
        rows, values = np.empty(shape, np.uint32), _empty(self.dtype, *shape).numpy()
        loops.place_nonzeros(self.keys, self.layout.sketch_dim, first, self.layout.scale, rows, values)
        run_in_threads(functools.partial(loop, x.numpy(), y.numpy(), rows, values), len(x), rows.size // 8)

    def project(self, x: Tensor, y: Tensor, first: int) -> None:
        self._run(loops.project_sparse, x, y, first)

    def lift(self, x: Tensor, y: Tensor, first: int) -> None:
        self._run(loops.lift_sparse, x, y, first)


class _Hadamard:
    """Transforms one block of columns at a time.

    Sylvester's matrix is a Kronecker product, so within a block each of its rows is ± a row of the
    block's own, smaller matrix. Blocks as long as the sketch cost as much to sample as to read.
    """

    def __init__(self, seed: int, layout: Layout, dtype: torch.dtype) -> None:
        self.scale = layout.scale
        self.columns = 1 << min(layout.order_bits, max((layout.sketch_dim - 1).bit_length(), _MIN_BLOCK_BITS))
        self.keys = loops.stream_keys(seed, layout.kind, 0, 1 + HIGH_STREAM)
        bits = layout.stratum_bits, layout.order_bits
        self.rows = loops.hadamard_rows(self.keys, layout.sketch_dim, layout.bands, *bits)
        self.places = (self.rows & (self.columns - 1)).astype(np.uint32)
        self.flips, self.signs = _empty(dtype, self.columns).numpy(), _empty(dtype, len(self.rows)).numpy()

    def _run(self, loop: Callable[..., None], x: Tensor, y: Tensor, first: int) -> None:
        block, skip = divmod(first, self.columns)
        loops.sign_block(self.keys, self.rows, block, self.scale, self.flips, self.signs)
        task = functools.partial(loop, x.numpy(), y.numpy(), skip, self.flips, self.places, self.signs)
        run_in_threads(task, len(x), self.columns // 4)

    def project(self, x: Tensor, y: Tensor, first: int) -> None:
        self._run(loops.project_block, x, y, first)

    def lift(self, x: Tensor, y: Tensor, first: int) -> None:
        self._run(loops.lift_block, x, y, first)


_STRIPS: dict[int, Callable[[int, Layout, torch.dtype], _Strips]] = {
    GAUSSIAN: _Dense,
    RADEMACHER: _Dense,
    SRHT: _Hadamard,
    SPARSE_SIGN: _Sparse,
}
_PIECE_VALUES = 2**22  # the most of the long vectors that is copied at once


def _pieces(
    items: int, offset: int, width: int, columns: int, dtype: torch.dtype
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the vectors and coordinates of each piece of [items, width], and room to hold it."""
    across = min(columns, width)
    down = min(items, max(1, _PIECE_VALUES // across))
    room = _empty(dtype, down * across)
    for top in range(0, items, down):
        count = min(down, items - top)
        for edge in range(-(offset % columns), width, columns):
            left, right = max(edge, 0), min(edge + columns, width)
            yield slice(top, top + count), slice(left, right), room[: count * (right - left)].view(count, -1)


def project(x: Tensor, seed: Tensor, layout: Layout, offset: int) -> Tensor:
    """Multiply each row of ``x`` [B, width] by the columns from ``offset``: [B, sketch_dim]."""
    dtype = product_dtype(x.dtype, _CPU)
    strips = _STRIPS[layout.kind](int(seed), layout, dtype)
    y = x.new_zeros(len(x), layout.sketch_dim, dtype=dtype)
    with without_autocast(_CPU):
        for items, columns, piece in _pieces(len(x), offset, x.shape[1], strips.columns, dtype):
            strips.project(piece.copy_(x[items, columns]), y[items], offset + columns.start)
    return y.to(x.dtype)


def lift(y: Tensor, seed: Tensor, layout: Layout, offset: int, width: int) -> Tensor:
    """The adjoint of ``project``: from [B, sketch_dim] to [B, width]."""
    dtype = product_dtype(y.dtype, _CPU)
    strips, x = _STRIPS[layout.kind](int(seed), layout, dtype), y.new_empty(len(y), width)
    y = y.to(dtype).contiguous()
    with without_autocast(_CPU):
        for items, columns, piece in _pieces(len(y), offset, width, strips.columns, dtype):
            strips.lift(piece, y[items], offset + columns.start)
            x[items, columns] = piece
    return x


def prepare(product: Product) -> Callable[[Tensor, Tensor, int], Tensor]:
    multiply = functools.partial(lift, width=product.width) if product.lifts else project
    return any_batch(lambda x, recipe, offset: multiply(x, recipe[SEED_AT], product.layout, offset))
