"""The stored format, as docs/lattice-design.md words it, in NumPy and by brute force."""

import functools
import itertools

import numpy as np
import scipy.linalg
import torch

from tests.sketch.oracle import mix, word
from unmat.lattice import LatticeMatrix
from unmat.lattice._format import Rotation

BASES = {
    "Z": np.ones((1, 1)),
    "D4": np.array([[2, 0, 0, 0], [-1, 1, 0, 0], [0, -1, 1, 0], [0, 0, -1, 1.0]]),
    "E8": np.vstack([2 * np.eye(8)[:1], (np.eye(8) - np.eye(8, k=-1))[1:7], np.full((1, 8), 0.5)]),
}
TOLERANCES = {torch.float16: 1.5e-3, torch.bfloat16: 8e-3, torch.float32: 3e-6, torch.float64: 1e-13}


@functools.cache
def codebook():
    """Of each coset of 2 E8, the shortest vector, and of those the last in lexicographic order."""
    whole = itertools.product((-2, -1, 0, 1, 2), repeat=8)
    halves = itertools.product((-1.5, -0.5, 0.5, 1.5), repeat=8)
    points = np.array([*whole, *halves])
    points = points[(points.sum(1) % 2 == 0) & ((points**2).sum(1) <= 4)]
    indices = np.rint(points @ np.linalg.inv(BASES["E8"])).astype(int) % 2 @ 2 ** np.arange(8)
    return np.array([max(points[indices == k], key=lambda p: (-p @ p, *p)) for k in range(256)])


def integers(codes):
    codes = codes.cpu().numpy()
    rows, blocks, bits = codes.shape
    centre = np.floor(8 * (2**bits - 1) * codebook().mean(0) + 0.5)
    return (8 * sum(2**m * codebook()[codes[:, :, m]] for m in range(bits)) - centre).reshape(
        rows, 8 * blocks
    )


def dense(w):
    """Return the float64 matrix that ``w`` stands for."""
    (features, seed, mixes), rotated = w._rotation, integers(w._codes)
    width, first = rotated.shape[1], 0
    while mixes and first < width:
        length = min(1024, 2 ** int(np.log2(width - first)))
        part = slice(first, first + length)
        signs = [
            1 - 2 * (word(mix(seed % 2**64), j // 64) >> j % 64 & 1) for j in range(first, first + length)
        ]
        rotated[:, part] = rotated[:, part] @ scipy.linalg.hadamard(length) / np.sqrt(length) * signs
        first += length
    return torch.tensor(rotated[:, :features], device=w.device) * w._scales[:, None]


def random_matrix(rows, features, bits, device, seed=5, rotate=True):
    """Any codes are a matrix, and these take no search."""
    codes = torch.randint(256, (rows, -(-features // 64) * 8, bits), dtype=torch.uint8, device=device)
    return LatticeMatrix(
        codes, (torch.rand(rows, device=device) + 0.5) / 100, Rotation(features, seed, rotate)
    )


def assert_near(found, expected, dtype=None):
    """Each vector is right to its type's precision, in the Euclidean norm."""
    assert found.shape == expected.shape
    error, length = (found.double() - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (error <= TOLERANCES[dtype or found.dtype] * length).all(), (error / length).max()


def decibels(weight, found):
    return float(10 * (weight.double().square().sum() / (weight.double() - found).square().sum()).log10())
