"""The lattice matrix on a CPU. One loop decodes and multiplies for a few vectors; more go by BLAS."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._core.batches import any_batch
from ..._runtime import cdiv, product_dtype, without_autocast
from ..._runtime.cpu import run_in_threads
from .. import _beam
from .._backend import Product, Sizes, one_by_one
from .._format import BLOCK, Rotation
from ..reference import NEAR_OVERFLOW
from . import dots, loops
from .coded_products import coded_products
from .searches import search
from .tables import decoding_arrays, rotation_arrays

__all__ = ["coded_products", "decode", "encode", "multiply_back", "prepare", "rotate", "search"]

Array = NDArray[Any]

_CPU = torch.device("cpu")
_TILE_VALUES, _LEAST_TILE_ROWS = 2**21, 64
_FEW_VECTORS, _GROUP = 32, 4
_SEARCH_WORK = 1000


@functools.cache
def _summing_arrays(bits: int) -> tuple[Array, Array]:
    words, offsets = decoding_arrays(bits, 1)
    quarters, levels = (offsets + 2) // 4, words.reshape(bits, 256).copy()
    levels[0] += (128 - quarters).astype(np.uint8).view(np.uint64)
    return levels, (4 * quarters - offsets).astype(np.float64)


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


def _in_one_loop(rotated: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    (rows, blocks, bits), count = codes.shape, len(rotated)
    (words, remainders), group = _summing_arrays(bits), 1 if count == 1 else _GROUP
    # PyTorch's memory is aligned for whole vectors of the CPU, and NumPy's is not.
    x = torch.nn.functional.pad(rotated, (0, 0, 0, -count % group)).numpy()
    y = rotated.new_empty(count, rows)
    units, shifts = np.empty((2, count))
    dots.normalise(x[:count], remainders, units, shifts)
    arrays = codes.flatten(1).numpy(), words, scales.numpy(), x, units, shifts, y.numpy()
    task = functools.partial(dots.multiply, *arrays, (0,) * bits, (0,) * group)
    run_in_threads(task, cdiv(rows, 4), blocks * (4 + count) // 2)
    return y


def _tiles(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    height = max(_LEAST_TILE_ROWS, _TILE_VALUES // (BLOCK * codes.shape[1]))
    for top in range(0, len(codes), height):
        rows = slice(top, top + height)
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
    is_few = len(x) <= _FEW_VECTORS
    wide = x.to(torch.promote_types(x.dtype, torch.float32) if is_few else product_dtype(x.dtype, _CPU))
    if (np.abs(wide.numpy()) > NEAR_OVERFLOW).any():
        wide = wide.double()
    y = (_in_one_loop if is_few else _by_tiles)(rotate(wide, rotation), codes, scales)
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def prepare(sizes: Sizes) -> Product:
    return one_by_one(sizes, multiply)


@any_batch
def multiply_back(y: Tensor, codes: Tensor, scales: Tensor, rotation: Rotation) -> Tensor:
    total = y.new_zeros(len(y), rotation.width, dtype=product_dtype(y.dtype, _CPU))
    for rows, tile in _tiles(codes, scales, total.dtype):
        total.addmm_(y[:, rows].to(total.dtype), tile)
    return rotate(total, rotation, back=True).to(y.dtype)
