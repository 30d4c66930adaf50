"""The four matrices as docs/sketch-design.md defines them, one entry at a time in Python integers."""

import functools
import math
from statistics import NormalDist

import numpy as np
import torch

KINDS = ["GaussianSketch", "RademacherSketch", "SRHTSketch", "SparseSignSketch"]


def mix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def word(key, *counters):
    for counter in counters:
        key = mix((key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64)
    return key


def quantile(field):
    size = float(np.float16(NormalDist().inv_cdf(0.5 + (field % 2**15 + 0.5) / 2**16)))
    return -size if field >= 2**15 else size


def _shuffled(key, row, bits):
    low_size, high_size = 2 ** (bits // 2), 2 ** (bits - bits // 2)
    high, low = divmod(row, low_size)
    for turn in (1, 3, 5):
        high ^= word(key, turn, low) % high_size
        low ^= word(key, turn + 1, high) % low_size
    return high * low_size + low


@functools.cache
def _hadamard_rows(key, n, k):
    m = (max(n, k) - 1).bit_length()
    s, c = min(m, 10), min(m, max(10, (k - 1).bit_length()))
    bands, rows = 2 ** (c - s), []
    for band in range(bands):
        for down in range((band + 1) * k // bands - band * k // bands):
            p = band * 2**s + (_shuffled(key, down, s) ^ word(key, 7, band) % 2**s)
            q = p // 8 % 32
            rows.append(p + sum((word(key, 8, 64 * (p - 8 * q) + t) >> q & 1) << t for t in range(c, m)))
    return rows


def column(kind, seed, n, k, j):
    """Column j of the matrix [k, n]."""
    key = word(mix(seed % 2**64), KINDS.index(kind))
    if kind == "SparseSignSketch":
        bands, entries = min(k, 8), [0.0] * k
        for band in range(bands):
            rows, bits = range(band * k // bands, (band + 1) * k // bands), word(key, band, j)
            entries[rows[bits // 2**32 * len(rows) // 2**32]] = (-1) ** (bits % 2) / math.sqrt(bands)
        return entries
    if kind == "GaussianSketch":
        entries = [
            quantile(word(key, i // 2, j // 2) >> 32 * (j % 2) + 16 * (i % 2) & 0xFFFF) for i in range(k)
        ]
    elif kind == "RademacherSketch":
        entries = [(-1) ** (word(key, i // 8, j // 8) >> 8 * (j % 8) + i % 8 & 1) for i in range(k)]
    else:
        flip = word(key, 0, j // 64) >> j % 64 & 1
        entries = [(-1) ** (flip + (row & j).bit_count()) for row in _hadamard_rows(key, n, k)]
    return [entry / math.sqrt(k) for entry in entries]


def columns(sketch, which=None):
    """Some columns of a sketch's matrix, or all, in float64."""
    recipe = type(sketch).__name__, sketch.seed, sketch.input_dim, sketch.sketch_dim
    which = range(sketch.input_dim) if which is None else which
    return torch.tensor([column(*recipe, j) for j in which], dtype=torch.float64).T
