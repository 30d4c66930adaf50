"""What each implementation of nested-lattice codes offers."""

from typing import Protocol

import torch
from torch import Tensor

from ..._runtime import Implementation, chooser
from .code import Code
from .pairing import Pairing


class NestedBackend(Protocol):
    """Its tensors are contiguous, aligned and not empty."""

    def nearest_points(self, x: Tensor, /) -> Tensor:
        """Return the lattice point that is nearest to each block."""

    def encode(self, x: Tensor, code: Code, /) -> Tensor:
        """Return codes [count, levels + 1]."""

    def decode(self, codes: Tensor, codebook: Tensor, code: Code, dtype: torch.dtype, /) -> Tensor:
        """Return the vectors [..., K] of codes [..., blocks, levels + 1]."""

    def dot(
        self, queries: Tensor, codes: Tensor, codebook: Tensor, code: Code, pairing: Pairing, /
    ) -> Tensor:
        """Return the products of floats [..., K], or of other codes, with the vectors of the codes."""


@chooser
def backend_for(implementation: Implementation) -> NestedBackend:
    if implementation == "cpu":
        from . import _cpu

        return _cpu
    from . import _cuda, reference

    return _cuda if implementation == "cuda" else reference
