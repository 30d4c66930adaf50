"""The lattice matrix on a CPU. Products are in integers where that is cheaper than decoding for BLAS."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from ..._core.batches import any_batch
from ..._runtime import cdiv, product_dtype, slices, without_autocast
from ..._runtime.cpu import run_in_threads
from .. import _beam
from .._backend import Product, Sizes, one_by_one
from .._format import BLOCK, Rotation
from ..reference import NEAR_OVERFLOW
from . import dots, loops
from .byte_products import bytes_beat_floats
from .coded_products import coded_products
from .searches import search
from .tables import decoding_arrays, rotation_arrays

__all__ = ["coded_products", "decode", "encode", "multiply_back", "prepare", "rotate", "search"]

Array = NDArray[Any]

_CPU = torch.device("cpu")
_TILE_VALUES, _LEAST_TILE_ROWS = 2**21, 64
_MOST_COLUMNS = 64
_CACHED_VECTORS = 64  # Every tile of rows reads all their columns, which should stay in L2.
_SEARCH_WORK = 1000


@functools.cache
def _search_arrays() -> tuple[Array, Array]:
    words = _beam.centred_codewords().numpy()
    return words.T.copy(), words @ words.T


def _padded(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Return a contiguous copy."""
    if missing := width - x.shape[1]:
        return pad(x.to(dtype), (0, missing))
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _rotate_in_place(padded: Array, rotation: Rotation, back: bool = False) -> None:
    if rotation.mixes:
        task = functools.partial(loops.rotate, padded, *rotation_arrays(rotation), back)
        run_in_threads(task, len(padded), padded.shape[1] // 2)


def rotate(x: Tensor, rotation: Rotation, back: bool = False) -> Tensor:
    """Take float32 or float64 vectors [T, features] to [T, width], or back."""
    padded = _padded(x, rotation.width, x.dtype)
    _rotate_in_place(padded.numpy(), rotation, back)
    return padded[:, : rotation.features].contiguous() if back else padded


def decode(codes: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    rows, blocks, bits = codes.shape
    tile = codes.new_empty(rows, BLOCK * blocks, dtype=dtype)
    factors = tile.new_ones(rows) if scales is None else scales.to(dtype).contiguous()
    arrays = codes.flatten(1).contiguous().numpy(), *decoding_arrays(bits, blocks), factors.numpy()
    run_in_threads(functools.partial(loops.decode, *arrays, tile.numpy(), (0,) * bits), rows, blocks // 2)
    return tile


def encode(targets: Tensor, bits: int) -> Tensor:
    codes = targets.new_empty(len(targets), bits, dtype=torch.uint8)
    task = functools.partial(loops.encode, targets.numpy(), *_search_arrays(), codes.numpy())
    run_in_threads(task, len(targets), _SEARCH_WORK * bits // 4)
    return codes


def _in_integers(rotated: Array, codes: Array, scales: Array, places: int) -> Tensor:
    """This takes arrays, since a tensor's methods would take a tenth of a product."""
    rows, blocks, bits = codes.shape
    y, offsets = np.empty((len(rotated), rows), rotated.dtype), decoding_arrays(bits, blocks)[1]
    if (missing := dots.ROWS - rows) > 0:
        codes, scales = np.pad(codes, [(0, missing), (0, 0), (0, 0)]), np.pad(scales, (0, missing))
    matrix = codes.reshape(len(codes), -1), scales, (0,) * bits, (0,) * places
    for own in slices(len(y), _CACHED_VECTORS):
        count = len(vectors := rotated[own])
        runs = np.empty((blocks // 8, count * places, 64), np.int8)
        shifts, units = np.empty(count * places), np.empty((2, count))
        dots.to_fixed_point(vectors, offsets, runs, shifts, units)
        task = functools.partial(dots.multiply, *matrix, runs, shifts, units, y[own])
        run_in_threads(task, cdiv(rows, dots.ROWS), blocks * (12 + count * places) // 3)
    return torch.from_numpy(y)


def _tiles(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    height = max(_LEAST_TILE_ROWS, _TILE_VALUES // (BLOCK * codes.shape[1]))
    for rows in slices(len(codes), height):
        yield rows, decode(codes[rows], scales[rows], dtype)


def _by_tiles(rotated: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    y = rotated.new_empty(len(rotated), len(codes))
    with without_autocast(_CPU):
        for rows, tile in _tiles(codes, scales, rotated.dtype):
            torch.mm(rotated, tile.T, out=y[:, rows])
    return y


@any_batch
def multiply(x: Tensor, codes: Tensor, scales: Tensor, rotation: Rotation, bias: Tensor | None) -> Tensor:
    scales, places, width = scales.view(torch.float32), x.element_size(), rotation.width
    is_cheap = places * x.shape[0] <= _MOST_COLUMNS or (places == 2 and bytes_beat_floats())
    in_integers = is_cheap and width <= dots.MAX_WIDTH
    dtype = torch.promote_types(x.dtype, torch.float32) if in_integers else product_dtype(x.dtype, _CPU)
    padded = _padded(x, width, dtype)
    if loops.exceeds(vectors := padded.numpy(), NEAR_OVERFLOW):
        vectors = (padded := padded.double()).numpy()
    _rotate_in_place(vectors, rotation)
    if in_integers:
        y = _in_integers(vectors, codes.numpy(), scales.numpy(), places)
    else:
        y = _by_tiles(padded, codes, scales)
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def prepare(sizes: Sizes) -> Product:
    return one_by_one(sizes, multiply)


@any_batch
def multiply_back(y: Tensor, codes: Tensor, scales: Tensor, rotation: Rotation) -> Tensor:
    total = y.new_zeros(len(y), rotation.width, dtype=product_dtype(y.dtype, _CPU))
    for rows, tile in _tiles(codes, scales, total.dtype):
        total.addmm_(y[:, rows].to(total.dtype), tile)
    return rotate(total, rotation, back=True).to(y.dtype)
