"""What the codes of a ``LatticeMatrix`` mean. All of it is stored data (docs/lattice-design.md).

Codes are uint8 [rows, blocks, bits], the finest level first. A block's 8 rotated weights are its row's scale
times the integers ``FINENESS`` × Σ 2ᵐ c(codeₘ) − ``centre``.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import rng
from ._geometry import LATTICES, codebook

BLOCK, MAX_BITS = 8, 4
WIDTH_MULTIPLE, SEGMENT = 64, 1024
# In eighths of the lattice's unit, the centre is near enough to the mean, and bfloat16 holds every weight.
FINENESS = 8


class Rotation(NamedTuple):
    """From ``features`` coordinates to the padded ones. Unless it ``mixes``, it only pads."""

    features: int
    seed: int
    mixes: bool

    @property
    def width(self) -> int:
        """The number of rotated coordinates."""
        return (self.features + WIDTH_MULTIPLE - 1) // WIDTH_MULTIPLE * WIDTH_MULTIPLE

    def signs(self, device: torch.device) -> Tensor:
        """Return the ±1 by which each coordinate is multiplied first."""
        key = rng.mixed(torch.full((), self.seed, dtype=torch.int64, device=device))
        words = rng.stream(key, torch.arange(self.width // 64, device=device))
        return 1 - 2 * (words[:, None] >> torch.arange(64, device=device) & 1).flatten()

    def transform_lengths(self) -> list[int]:
        """Return the lengths of the Hadamard transforms that follow, from the first coordinate on."""
        whole, rest = divmod(self.width, SEGMENT)
        return [SEGMENT] * whole + [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]


@functools.cache
def codewords() -> Tensor:
    """Return the 256 codewords times ``FINENESS``, as integers [256, 8] on the CPU."""
    with torch.inference_mode(False):
        return codebook(LATTICES["E8"], 2).long() * (FINENESS // 2)


@functools.cache
def centre(bits: int) -> tuple[int, ...]:
    """Return the mean of all sums of ``bits`` levels, rounded."""
    return tuple(((2**bits - 1) * total + 128) // 256 for total in codewords().sum(0).tolist())


@functools.cache
def digits_from_zero(bits: int) -> tuple[Tensor, tuple[int, ...]]:
    """Return the codewords as digits of 0 to 4, and what to subtract from 4 times the levels' sum."""
    least = codewords().amin(0)
    offsets = (middle - (2**bits - 1) * low for middle, low in zip(centre(bits), least.tolist(), strict=True))
    return (codewords() - least) // 4, tuple(offsets)


@functools.cache
def largest_integer(bits: int) -> int:
    """Return a bound on the size of a weight's integer."""
    offsets = digits_from_zero(bits)[1]
    return max(*offsets, 16 * (2**bits - 1) - min(offsets))
