"""What fixes a sketch's matrix, beside its seed. All of it is stored data: a change needs a new version."""

import functools
import math
from typing import Final, NamedTuple

import numpy as np
import torch
from torch import Tensor

VERSION: Final = 1
GAUSSIAN, RADEMACHER, SRHT, SPARSE_SIGN = range(4)
NAMES: Final = ("GaussianSketch", "RademacherSketch", "SRHTSketch", "SparseSignSketch")
SEED_AT: Final = 4  # A recipe is the int64 tensor [version, kind, input_dim, sketch_dim, seed].

MAX_INPUT_DIM, MAX_SKETCH_DIM = 2**48, 2**30
MAX_NONZEROS: Final = 8
SHUFFLE_ROUNDS: Final = 6
BLOCK_BITS: Final = 10  # An SRHT shares its rows evenly among blocks of this many strata.
SHIFT_STREAM, HIGH_STREAM = 7, 8  # They follow the signs' stream and the shuffle's.


class Layout(NamedTuple):
    """A kind of matrix and its shape."""

    kind: int
    input_dim: int
    sketch_dim: int

    @property
    def nonzeros(self) -> int:
        """The entries in a column that are not 0."""
        return min(self.sketch_dim, MAX_NONZEROS) if self.kind == SPARSE_SIGN else self.sketch_dim

    @property
    def scale(self) -> float:
        """The factor that gives columns of unit variance entries a mean squared length of 1."""
        return self.nonzeros**-0.5

    @property
    def order_bits(self) -> int:
        """log₂ of the order of the Hadamard matrix from which an SRHT takes its rows."""
        return (max(self.input_dim, self.sketch_dim) - 1).bit_length()

    @property
    def stratum_bits(self) -> int:
        """How many of their lowest bits tell an SRHT's rows apart."""
        return min(self.order_bits, max((self.sketch_dim - 1).bit_length(), BLOCK_BITS))

    @property
    def bands(self) -> int:
        """The near-equal bands that the rows of an SRHT or a sparse sketch form."""
        return 1 << max(self.stratum_bits - BLOCK_BITS, 0) if self.kind == SRHT else self.nonzeros


class Product(NamedTuple):
    """From [..., width] to [..., sketch_dim] by some columns of a matrix, or back if it ``lifts``."""

    layout: Layout
    lifts: bool
    batch_shape: tuple[int, ...]
    skipped: int  # The columns start so many places past a multiple of 1,024.
    width: int
    dtype: torch.dtype
    device: torch.device

    @property
    def vectors(self) -> int:
        """How many there are."""
        return math.prod(self.batch_shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's."""
        return *self.batch_shape, self.width if self.lifts else self.layout.sketch_dim

    @property
    def real_bytes(self) -> int:
        """The size of a sum."""
        return max(self.dtype.itemsize, 4)


@functools.cache
def normal_quantiles(device: torch.device) -> Tensor:
    """Return 2¹⁶ equally likely values of a standard normal: the positives in order, then their negations.

    They are rounded to float16, so a Tensor Core multiplies by exactly the values that a CPU does.
    """
    middles = (torch.arange(2**15, dtype=torch.float64, device="cpu") + 0.5) / 2**16
    # NumPy rounds once; PyTorch goes through float32, which would tie the table to the last bits of ndtri.
    positive = torch.special.ndtri(0.5 + middles).numpy().astype(np.float16).astype(np.float32)
    return torch.from_numpy(np.concatenate((positive, -positive))).to(device)
