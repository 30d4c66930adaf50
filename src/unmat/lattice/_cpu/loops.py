"""The lattice matrix's loops, compiled by Numba. Each takes a range of items last, for ``run_in_threads``."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core._cpu.butterflies import butterflies
from ..._runtime.cpu import jit, jit_with_sums_in_any_order
from .. import _beam
from .bit_slices import decode_most

Array = NDArray[Any]

# Numba's cache would not notice a change of these in their own file.
_WIDTH, _INDEX_MASK = 8, 0xFFF
assert (_WIDTH, _INDEX_MASK) == (_beam.WIDTH, _beam.INDEX_MASK)

_TAKEN, _DECODED_ROWS = 2**31 - 1, 8


@jit
def exceeds(x: Array, bound: float) -> bool:
    """Say whether any value of contiguous ``x`` is larger in size."""
    values, is_larger = x.reshape(-1), False
    for k in range(len(values)):
        is_larger |= abs(values[k]) > bound
    return is_larger


@jit
def rotate(x: Array, signs: Array, lengths: Array, back: bool, start: int, stop: int) -> None:
    """Rotate padded vectors in place."""
    for row in range(start, stop):
        first = 0
        for length in lengths:
            part, flips = x[row, first : first + length], signs[first : first + length]
            scale = x.dtype.type(1 / np.sqrt(length))
            for k in range(length):
                part[k] *= scale if back else scale * flips[k]
            butterflies(part)
            for k in range(length if back else 0):
                part[k] *= flips[k]
            first += length


@jit
def decode_blocks(source: Array, words: Array, target: Array, levels: Any) -> None:
    """Fill ``target`` from the first blocks, with a byte for each weight.

    Both are flat and contiguous. ``levels`` is a tuple, to fix its length.
    """
    bits = np.uint64(len(levels))
    for block in range(np.uint64(decode_most(source, target, levels)), np.uint64(len(target))):
        total = np.uint64(0)
        for level in range(bits):
            total += words[np.uint64(256) * level + np.uint64(source[block * bits + level])]
        target[block] = total


@jit
def decode_rows(codes: Array, words: Array, packed: Array, levels: Any) -> None:
    """Fill ``packed`` [rows, blocks] from the first rows."""
    decode_blocks(codes.reshape(-1), words, packed.reshape(-1), levels)


@jit
def decode(
    codes: Array, words: Array, offsets: Array, scales: Array, tile: Array, levels: Any, start: int, stop: int
) -> None:
    packed = np.empty((_DECODED_ROWS, tile.shape[1] // 8), np.uint64)
    for top in range(start, stop, _DECODED_ROWS):
        decode_rows(codes[top:], words, packed[: stop - top], levels)
        for row in range(top, min(top + _DECODED_ROWS, stop)):
            weights, scale, digits = tile[row], scales[row], packed[row - top].view(np.uint8)
            for k in range(len(weights)):
                weights[k] = np.float32(np.int32(np.int32(4) * digits[k] - offsets[k])) * scale


@jit_with_sums_in_any_order
def dot(x: Array, y: Array) -> float:
    total = 0.0
    for k in range(len(x)):
        total += x[k] * y[k]
    return total


@jit
def encode(targets: Array, words: Array, gram: Array, codes: Array, start: int, stop: int) -> None:
    """A survivor keeps its residual's products with the codewords: its parent's, less a row of ``gram``."""
    norms, distances = np.diag(gram).copy(), np.empty((_WIDTH, 256), np.float32)
    keys, least = distances.view(np.int32), np.empty(_WIDTH, np.int32)
    products = np.empty((2, _WIDTH, 256), np.float32)
    lengths, paths = np.empty((2, _WIDTH), np.float32), np.empty((2, _WIDTH), np.int64)
    for block in range(start, stop):
        for code in range(256):
            total = np.float32(0)
            for k in range(8):
                total += targets[block, k] * words[k, code]
            products[0, 0, code] = total
        lengths[0, 0], paths[0, 0], count, old = 0, 0, 1, 0
        for k in range(8):
            lengths[0, 0] += targets[block, k] * targets[block, k]
        for level in range(codes.shape[1] - 1, -1, -1):
            step, new = np.float32(1 << level), 1 - old
            square, twice = step * step, step + step
            for parent in range(count):
                length, low = lengths[old, parent], np.int32(_TAKEN)
                for code in range(256):
                    distances[parent, code] = (
                        length + square * norms[code] - twice * products[old, parent, code]
                    )
                for code in range(256):
                    key = np.int32(np.int32(keys[parent, code] & ~_INDEX_MASK) | np.int32(parent << 8 | code))
                    keys[parent, code], low = key, min(low, key)
                least[parent] = low
            for rank in range(_WIDTH):
                low = least[0]
                for parent in range(1, count):
                    low = min(low, least[parent])
                parent, chosen = low >> 8 & _WIDTH - 1, low & 255
                paths[new, rank] = paths[old, parent] << 8 | chosen
                if not level:
                    break
                change = square * norms[chosen] - twice * products[old, parent, chosen]
                lengths[new, rank] = lengths[old, parent] + change
                for code in range(256):
                    products[new, rank, code] = products[old, parent, code] - step * gram[chosen, code]
                keys[parent, chosen], low = _TAKEN, np.int32(_TAKEN)
                for code in range(256):
                    low = min(low, keys[parent, code])
                least[parent] = low
            count, old = _WIDTH, new
        for level in range(codes.shape[1]):
            codes[block, level] = paths[old, 0] >> 8 * level & 255
