"""The four matrices, entry by entry, and their products in float64 tiles.

A seed gives each kind numbered streams of 64-bit words, and an entry is a few bits of one word.
"""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._core.batches import any_batch
from .._core.rng import mixed, shifted, stream
from ._layout import (
    BLOCK_BITS,
    GAUSSIAN,
    HIGH_STREAM,
    RADEMACHER,
    SEED_AT,
    SHIFT_STREAM,
    SHUFFLE_ROUNDS,
    SPARSE_SIGN,
    SRHT,
    Layout,
    Product,
    normal_quantiles,
)

_TILE_ENTRIES = 2**20


def _sign(bits: Tensor) -> Tensor:
    return 1 - 2 * (bits & 1)


def _parity(words: Tensor) -> Tensor:
    for distance in (32, 16, 8, 4, 2, 1):
        words = words ^ (words >> distance)
    return words & 1


def _fields(key: Tensor, rows: Tensor, columns: Tensor, side: int) -> Tensor:
    """Give each square of ``side`` × ``side`` entries a word, and each entry a field, column by column."""
    width = 64 // side**2
    words = stream(stream(key, rows // side), columns // side)
    return (words >> width * (side * (columns % side) + rows % side)) & (2**width - 1)


def _gaussian(key: Tensor, layout: Layout, rows: Tensor, columns: Tensor) -> Tensor:
    return normal_quantiles(key.device)[_fields(key, rows, columns, 2)]


def _rademacher(key: Tensor, layout: Layout, rows: Tensor, columns: Tensor) -> Tensor:
    return _sign(_fields(key, rows, columns, 8))


def _shuffled(key: Tensor, rows: Tensor, bits: int) -> Tensor:
    """Map distinct rows to distinct numbers of ``bits`` bits, by a Feistel network."""
    low_bits = bits // 2
    high, low = rows >> low_bits, rows & (2**low_bits - 1)
    for turn in range(1, SHUFFLE_ROUNDS, 2):
        high = high ^ (stream(stream(key, turn), low) & (2 ** (bits - low_bits) - 1))
        low = low ^ (stream(stream(key, turn + 1), high) & (2**low_bits - 1))
    return high << low_bits | low


def _bands(layout: Layout, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's band, with the band's first row and its height."""
    bands, height = layout.bands, layout.sketch_dim
    band = ((rows + 1) * bands - 1) // height
    top = band * height // bands
    return band, top, (band + 1) * height // bands - top


def _hadamard_rows(key: Tensor, layout: Layout, rows: Tensor) -> Tensor:
    """Give each row a stratum of its own, which is its low bits, and random bits above those."""
    (band, top, _), bits = _bands(layout, rows), min(layout.order_bits, BLOCK_BITS)
    shift = stream(stream(key, SHIFT_STREAM), band) & (2**bits - 1)
    stratum = band << bits | _shuffled(key, rows - top, bits) ^ shift
    high = torch.arange(layout.stratum_bits, layout.order_bits, device=rows.device)
    tooth = stratum // 8 % 32
    words = stream(stream(key, HIGH_STREAM), 64 * (stratum - 8 * tooth) + high)
    return stratum + ((words >> tooth & 1) << high).sum(1, keepdim=True)


def _srht(key: Tensor, layout: Layout, rows: Tensor, columns: Tensor) -> Tensor:
    """Random rows of a Hadamard matrix, with a random sign for each column."""
    flips = stream(stream(key, 0), columns // 64) >> columns % 64
    return _sign(flips ^ _parity(_hadamard_rows(key, layout, rows) & columns))


def _sparse_sign(key: Tensor, layout: Layout, rows: Tensor, columns: Tensor) -> Tensor:
    """The rows form near-equal bands, and a column has one ±1 in each (Kane and Nelson 2014)."""
    band, top, height = _bands(layout, rows)
    words = stream(stream(key, band), columns)
    return _sign(words) * (rows == top + (shifted(words, 32) * height >> 32))


_ENTRIES = {GAUSSIAN: _gaussian, RADEMACHER: _rademacher, SRHT: _srht, SPARSE_SIGN: _sparse_sign}


def _tiles(seed: Tensor, layout: Layout, offset: int, width: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield unscaled float64 tiles of ``width`` columns from ``offset``, each with its place among them."""
    key, height = stream(mixed(seed), layout.kind), layout.sketch_dim
    down = min(height, _TILE_ENTRIES)
    across = _TILE_ENTRIES // down
    for top in range(0, height, down):
        rows = torch.arange(top, min(top + down, height), device=seed.device)[:, None]
        for left in range(0, width, across):
            columns = offset + torch.arange(left, min(left + across, width), device=seed.device)
            tile = _ENTRIES[layout.kind](key, layout, rows, columns).double()
            yield slice(top, top + down), slice(left, left + across), tile


def matrix(seed: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    """Return the whole matrix, [sketch_dim, input_dim]."""
    result = seed.new_empty(layout.sketch_dim, layout.input_dim, dtype=dtype)
    for rows, columns, tile in _tiles(seed, layout, 0, layout.input_dim):
        result[rows, columns] = tile * layout.scale
    return result


def project(x: Tensor, seed: Tensor, layout: Layout, offset: int) -> Tensor:
    """Multiply each row of ``x`` [B, width] by the columns from ``offset``: [B, sketch_dim]."""
    result = x.new_zeros(len(x), layout.sketch_dim, dtype=torch.float64)
    for rows, columns, tile in _tiles(seed, layout, offset, x.shape[1]):
        result[:, rows] += x[:, columns].double() @ tile.T
    return (result * layout.scale).to(x.dtype)


def lift(y: Tensor, seed: Tensor, layout: Layout, offset: int, width: int) -> Tensor:
    """The adjoint of ``project``: from [B, sketch_dim] to [B, width]."""
    result = y.new_zeros(len(y), width, dtype=torch.float64)
    for rows, columns, tile in _tiles(seed, layout, offset, width):
        result[:, columns] += y[:, rows].double() @ tile
    return (result * layout.scale).to(y.dtype)


def prepare(product: Product) -> Callable[[Tensor, Tensor, int], Tensor]:
    multiply = functools.partial(lift, width=product.width) if product.lifts else project
    return any_batch(lambda x, recipe, offset: multiply(x, recipe[SEED_AT], product.layout, offset))
