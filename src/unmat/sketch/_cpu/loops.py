"""The matrices of ``reference.py`` and the sparse and Hadamard products, compiled by Numba.

Threads share a loop by its last two arguments, a range of its rows.
"""

from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from ..._core._cpu.butterflies import butterflies
from ..._runtime import cdiv
from ..._runtime.cpu import jit
from .._layout import BLOCK_BITS, HIGH_STREAM, SHIFT_STREAM, SHUFFLE_ROUNDS

Array = NDArray[Any]

# Numba's cache would keep old values.
assert (SHUFFLE_ROUNDS, SHIFT_STREAM, HIGH_STREAM, BLOCK_BITS) == (6, 7, 8, 10)


@jit
def _mixed(word: uint64) -> uint64:
    word = (word ^ word >> uint64(30)) * uint64(0xBF58476D1CE4E5B9)
    word = (word ^ word >> uint64(27)) * uint64(0x94D049BB133111EB)
    return word ^ word >> uint64(31)


@jit
def _stream(key: uint64, counter: int) -> uint64:
    return _mixed(key + uint64(counter + 1) * uint64(0x9E3779B97F4A7C15))


@jit
def stream_keys(seed: int, kind: int, first: int, count: int) -> Array:
    """Return the keys of ``count`` of a matrix's streams."""
    key, keys = _stream(_mixed(uint64(seed)), kind), np.empty(count, uint64)
    for index in range(count):
        keys[index] = _stream(key, first + index)
    return keys


@jit
def fill_rademacher(tile: Array, keys: Array, first: int, signs: Array, start: int, stop: int) -> None:
    """Write the transposed squares, 8 × 8, from square ``first`` across. ``signs`` [256, 8] spells a byte."""
    words = np.empty_like(keys)
    for across in range(start, stop):
        for down in range(len(keys)):
            words[down] = _stream(keys[down], first + across)
        for column in range(8):
            line, shift = tile[8 * across + column], uint64(8 * column)
            for down in range(len(keys)):
                byte = words[down] >> shift & uint64(255)
                a, b, c, d = signs[byte, 0], signs[byte, 1], signs[byte, 2], signs[byte, 3]
                e, f, g, h = signs[byte, 4], signs[byte, 5], signs[byte, 6], signs[byte, 7]
                at = 8 * down  # With every load before the first store, the eight become one vector's.
                line[at], line[at + 1], line[at + 2], line[at + 3] = a, b, c, d
                line[at + 4], line[at + 5], line[at + 6], line[at + 7] = e, f, g, h


@jit
def fill_gaussian(tile: Array, keys: Array, first: int, quantiles: Array, start: int, stop: int) -> None:
    """Write the transposed squares, 2 × 2, from square ``first`` across."""
    words = np.empty_like(keys)
    fields = words.view(np.uint16)
    for across in range(start, stop):
        for down in range(len(keys)):
            words[down] = _stream(keys[down], first + across)
        even, odd = tile[2 * across], tile[2 * across + 1]
        for down in range(len(keys)):
            even[2 * down], even[2 * down + 1] = quantiles[fields[4 * down]], quantiles[fields[4 * down + 1]]
            odd[2 * down] = quantiles[fields[4 * down + 2]]
            odd[2 * down + 1] = quantiles[fields[4 * down + 3]]


@jit
def place_nonzeros(keys: Array, height: int, first: int, scale: float, rows: Array, values: Array) -> None:
    """Write the ``rows`` and ``values`` [columns, bands] of a sparse matrix's columns from ``first``."""
    for band in range(len(keys)):
        top, bottom = band * height // len(keys), (band + 1) * height // len(keys)
        for column in range(len(rows)):
            word = _stream(keys[band], first + column)
            rows[column, band] = uint64(top) + ((word >> uint64(32)) * uint64(bottom - top) >> uint64(32))
            values[column, band] = scale * (1 - 2 * np.int64(word & uint64(1)))


@jit
def project_sparse(x: Array, y: Array, rows: Array, values: Array, start: int, stop: int) -> None:
    """Add the product to ``y``."""
    for item in range(start, stop):
        sums = y[item]
        for column in range(len(rows)):
            value = x[item, column]
            for band in range(rows.shape[1]):
                sums[rows[column, band]] += values[column, band] * value


@jit
def lift_sparse(x: Array, y: Array, rows: Array, values: Array, start: int, stop: int) -> None:
    """Write the adjoint's product to ``x``."""
    for item in range(start, stop):
        sums = y[item]
        for column in range(len(rows)):
            total = x.dtype.type(0)
            for band in range(rows.shape[1]):
                total += values[column, band] * sums[rows[column, band]]
            x[item, column] = total


@jit
def _shuffled_rows(keys: Array, height: int, bits: int) -> Array:
    low_bits, rows = bits // 2, np.empty(height, np.int64)
    low_mask, high_mask = (1 << low_bits) - 1, (1 << bits - low_bits) - 1
    for row in range(height):
        high, low = row >> low_bits, row & low_mask
        for turn in range(1, SHUFFLE_ROUNDS, 2):
            high ^= int(np.int64(_stream(keys[turn], low))) & high_mask
            low ^= int(np.int64(_stream(keys[turn + 1], high))) & low_mask
        rows[row] = high << low_bits | low
    return rows


@jit
def hadamard_rows(keys: Array, height: int, bands: int, stratum_bits: int, order_bits: int) -> Array:
    """Return the rows that an SRHT takes of the Hadamard matrix."""
    bits, rows = min(order_bits, BLOCK_BITS), np.empty(height, np.int64)
    places = _shuffled_rows(keys, cdiv(height, bands), bits)
    for band in range(bands):
        top = band * height // bands
        shift = int(np.int64(_stream(keys[SHIFT_STREAM], band))) & (1 << bits) - 1
        for row in range(top, (band + 1) * height // bands):
            rows[row] = stratum = band << bits | places[row - top] ^ shift
            tooth = stratum // 8 % 32
            for high in range(stratum_bits, order_bits):
                word = np.int64(_stream(keys[HIGH_STREAM], 64 * (stratum - 8 * tooth) + high))
                rows[row] |= (word >> tooth & 1) << high
    return rows


@jit
def sign_block(keys: Array, rows: Array, block: int, scale: float, flips: Array, signs: Array) -> None:
    """Write the scaled ``flips`` of a block's columns, and the ``signs`` with which it enters each row."""
    first = block * len(flips)
    for start in range(0, len(flips), 64):
        word = _stream(keys[0], (first + start) // 64)
        for bit in range(min(64, len(flips))):
            flips[start + bit] = scale * (1 - 2 * np.int64(word >> uint64(bit) & uint64(1)))
    for row in range(len(rows)):
        shared = rows[row] & first
        for level in range(6):
            shared ^= shared >> (32 >> level)
        signs[row] = 1 - 2 * (shared & 1)


@jit
def project_block(
    x: Array, y: Array, skip: int, flips: Array, places: Array, signs: Array, start: int, stop: int
) -> None:
    """Add to ``y`` the share of a block, whose columns from ``skip`` are those of ``x``."""
    block = np.empty_like(flips)
    given, factors = block[skip : skip + x.shape[1]], flips[skip:]
    for item in range(start, stop):
        block[:skip], block[skip + len(given) :] = 0, 0
        for column in range(len(given)):
            given[column] = x[item, column] * factors[column]
        butterflies(block)
        for row in range(len(places)):
            y[item, row] += signs[row] * block[places[row]]


@jit
def lift_block(
    x: Array, y: Array, skip: int, flips: Array, places: Array, signs: Array, start: int, stop: int
) -> None:
    """Write the adjoint's product with these columns of a block to ``x``."""
    block = np.empty_like(flips)
    wanted, factors = block[skip : skip + x.shape[1]], flips[skip:]
    scale = abs(flips[0])
    for item in range(start, stop):
        block[:] = 0
        for row in range(len(places)):
            block[places[row]] += signs[row] * scale * y[item, row]
        butterflies(block)
        for column in range(len(wanted)):
            x[item, column] = wanted[column] if factors[column] > 0 else -wanted[column]
