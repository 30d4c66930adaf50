"""What each implementation of the lattice matrix offers."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._runtime import Implementation, chooser
from ._format import Rotation
from ._scoring import Rows

Matrix = tuple[Tensor, Tensor, Tensor | None]  # codes, scales and a bias
Product = Callable[[Tensor, Sequence[Matrix], Tensor | None], list[Tensor]]  # of x, matrices and experts


class Sizes(NamedTuple):
    """Of the products x Wᵀ with up to three matrices, or with a stack of experts that each have ``rows``."""

    batch_shape: tuple[int, ...]  # of the results
    vectors: int
    rows: tuple[int, ...]
    bits: int
    dtype: torch.dtype
    rotation: Rotation
    device: torch.device
    experts: int = 0
    repeats: int = 1  # of each vector of x, once for each of its experts


def pairs_by_expert(chosen: Tensor, rows: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield the rows of each expert that is ``chosen``, and its places in that. It waits for the device."""
    ordered, order = chosen.flatten().sort()
    experts, counts = ordered.unique_consecutive(return_counts=True)
    for expert, pairs in zip(experts.tolist(), order.split(counts.tolist()), strict=True):
        yield slice(expert * rows, (expert + 1) * rows), pairs


def one_by_one(
    sizes: Sizes, multiply: Callable[[Tensor, Tensor, Tensor, Rotation, Tensor | None], Tensor]
) -> Product:
    """Make a product from one that takes a single matrix."""

    def each(x: Tensor, matrices: Sequence[Matrix], chosen: Tensor | None) -> list[Tensor]:
        if chosen is None:
            return [multiply(x, codes, scales, sizes.rotation, bias) for codes, scales, bias in matrices]
        ((codes, scales, _),), (rows,) = matrices, sizes.rows
        y = x.new_empty(sizes.vectors, rows)
        for own, pairs in pairs_by_expert(chosen, rows):
            some = x[pairs // sizes.repeats]
            y[pairs] = multiply(some, codes[own], scales[own], sizes.rotation, None)
        return [y]

    return each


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

    def search(
        self, queries: Tensor, rows: Rows, rotation: Rotation, k: int, metric: str, /
    ) -> tuple[Tensor, Tensor]:
        """Return the scores and ids [T, k] of the best rows for queries [T, features], and then ids of −1."""

    def coded_products(self, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, /) -> Tensor:
        """Return the float32 products [rows of a, rows of b] of two matrices' rotated weights."""


@chooser
def backend_for(implementation: Implementation) -> LatticeBackend:
    if implementation == "cpu":
        from . import _cpu

        return _cpu
    from . import _cuda, reference

    return _cuda if implementation == "cuda" else reference
