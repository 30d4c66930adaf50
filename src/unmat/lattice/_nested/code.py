"""What a ``HierarchicalQuantizer``'s codes mean. It is stored data (docs/lattice-design.md).

Codes are integers [..., blocks, levels + 1]: each level's index into the codebook, the finest first, then the
block's retries. A block is ``scale`` × 2^(retries / 3) × Σ qᵐ c(indexₘ).
"""

from typing import NamedTuple

import torch

LARGEST = 2.0**128  # A block with a value this large is not coded: it gets −1 retries, and decodes to NaN.


class Code(NamedTuple):
    """The lattice, by its dimension, and the rest of a quantizer's settings."""

    dimension: int
    q: int
    levels: int
    scale: float

    @property
    def entries(self) -> int:
        """The size of the codebook."""
        return self.q**self.dimension

    @property
    def index_dtype(self) -> torch.dtype:
        """The type of the codes."""
        return torch.int16 if self.entries <= 2**15 else torch.int32

    @property
    def denominator(self) -> int:
        """What the codebook's integers are to be divided by."""
        return 2 if self.dimension == 8 else 1

    @property
    def units(self) -> tuple[float, float, float]:
        """The scale after 0, 1 and 2 retries. The cube roots are written out, to be the same everywhere."""
        return self.scale, self.scale * 1.2599210498948732, self.scale * 1.5874010519681996

    @property
    def reach(self) -> float:
        """In units of the scale, a bound on the coordinates that do not overload."""
        return 2.0 * self.q**self.levels + 1
