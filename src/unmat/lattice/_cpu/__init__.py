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
from .byte_products import has_byte_dots
from .coded_products import coded_products
from .coded_tiles import in_runs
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


def rotate(x: Tensor, rotation: Rotation, back: bool = False) -> Tensor:
    """Take float32 or float64 vectors [T, features] to [T, width], or back."""
    padded = x.new_zeros(len(x), rotation.width)
    padded[:, : x.shape[1]] = x
    if rotation.mixes:
        task = functools.partial(loops.rotate, padded.numpy(), *rotation_arrays(rotation), back)
        run_in_threads(task, len(x), rotation.width // 2)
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


def _in_integers(rotated: Tensor, codes: Tensor, scales: Tensor, places: int) -> Tensor:
    (rows, blocks, bits), y = codes.shape, rotated.new_empty(len(rotated), len(codes))
    if rows < dots.ROWS:
        codes, scales = pad(codes, (0, 0, 0, 0, 0, dots.ROWS - rows)), pad(scales, (0, dots.ROWS - rows))
    matrix = codes.numpy().reshape(len(codes), -1), scales.numpy(), (0,) * bits, (0,) * places
    for own in slices(len(y), _CACHED_VECTORS):
        columns, *terms = dots.fixed_point(rotated.numpy()[own], decoding_arrays(bits, blocks)[1], places)
        task = functools.partial(dots.multiply, *matrix, in_runs(columns), *terms, y.numpy()[own])
        run_in_threads(task, cdiv(rows, dots.ROWS), blocks * (12 + len(columns)) // 3)
    return y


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
    scales = scales.view(torch.float32)
    places = x.element_size()
    is_cheap = places * len(x) <= _MOST_COLUMNS or (places == 2 and has_byte_dots())
    in_integers = is_cheap and rotation.width <= dots.MAX_WIDTH
    wide = x.to(torch.promote_types(x.dtype, torch.float32) if in_integers else product_dtype(x.dtype, _CPU))
    if (np.abs(wide.numpy()) > NEAR_OVERFLOW).any():
        wide = wide.double()
    rotated = rotate(wide, rotation)
    y = _in_integers(rotated, codes, scales, places) if in_integers else _by_tiles(rotated, codes, scales)
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def prepare(sizes: Sizes) -> Product:
    return one_by_one(sizes, multiply)


@any_batch
def multiply_back(y: Tensor, codes: Tensor, scales: Tensor, rotation: Rotation) -> Tensor:
    total = y.new_zeros(len(y), rotation.width, dtype=product_dtype(y.dtype, _CPU))
    for rows, tile in _tiles(codes, scales, total.dtype):
        total.addmm_(y[:, rows].to(total.dtype), tile)
    return rotate(total, rotation, back=True).to(y.dtype)
