"""What each implementation of the lattice matrix offers."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._runtime import Implementation, chooser
from ._format import Rotation

Product = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # of x, codes, scales and a bias


class Sizes(NamedTuple):
    """Of a product x Wᵀ."""

    batch_shape: tuple[int, ...]
    vectors: int
    rows: int
    bits: int
    dtype: torch.dtype
    rotation: Rotation
    device: torch.device


class LatticeBackend(Protocol):
    """No tensor is empty. Codes and scales are contiguous, and codes are aligned to 16 bytes."""

    def rotate(self, x: Tensor, rotation: Rotation, back: bool = False, /) -> Tensor:
        """Take vectors [T, features] to [T, width], or back."""

    def encode(self, targets: Tensor, bits: int, /) -> Tensor:
        """Return the codes [count, bits] of ``_beam.targets`` [count, 8]."""

    def decode(self, codes: Tensor, scales: Tensor | None, dtype: torch.dtype, /) -> Tensor:
        """Return the rotated weights [rows, 8 × blocks], or without ``scales`` their integers."""

    def prepare(self, sizes: Sizes, /) -> Product:
        """Return x Wᵀ + bias for x [..., features]. The scales may be their bits. The bias has x's type."""

    def multiply_back(self, y: Tensor, codes: Tensor, scales: Tensor, rotation: Rotation, /) -> Tensor:
        """Return y W for y [..., rows]."""

    def distances(
        self, cosines: Tensor, units: Tensor, query_lengths: Tensor, codes: Tensor, scales: Tensor,
        lengths: Tensor, rotation: Rotation, is_cosine: bool, /,
    ) -> Tensor:  # fmt: skip
        """Turn float32 cosines [T, rows] into distances."""

    def integer_products(self, a: Tensor, b: Tensor, /) -> Tensor:
        """Return the float32 products [rows of a, rows of b] of two matrices' integers."""


@chooser
def backend_for(implementation: Implementation) -> LatticeBackend:
    if implementation == "cpu":
        from . import _cpu

        return _cpu
    from . import _cuda, reference

    return _cuda if implementation == "cuda" else reference
