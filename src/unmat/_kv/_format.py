"""What a layer's coded keys and values mean (docs/attention-design.md)."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..lattice._internal import Rotation

SEGMENT = 64  # tokens that are coded together, and whose keys share a mean
RECENT_SLACK = 32  # So many can be cropped, and leave the window exact.
DIMENSIONS_MULTIPLE, MAX_DIMENSIONS = 16, 256  # A GPU's lane takes two blocks.


class Coded(NamedTuple):
    """All are contiguous. Where two lie side by side, the key's is before the value's."""

    codes: Tensor  # uint8 [B, Hkv, capacity, D / 8, 2, bits]
    scales: Tensor  # bfloat16 [B, Hkv, capacity, 2]
    means: Tensor  # [B, Hkv, capacity / SEGMENT, D]
    exact: Tensor  # [B, Hkv, sink + ring, 2, D]: the sink by rank, and recent tokens by position
    sink_positions: Tensor  # int64 [B, sink], with −1 for none

    @property
    def sink(self) -> int:
        """The tokens at the start that stay exact."""
        return self.sink_positions.shape[1]

    @property
    def ring(self) -> int:
        """The recent tokens that it has room for."""
        return self.exact.shape[2] - self.sink

    def slots(self, start: int, stop: int) -> Tensor:
        """Return where these recent positions lie in ``exact``."""
        return self.sink + torch.arange(start, stop, device=self.exact.device) % self.ring


def coded_tokens(length: int, window: int) -> int:
    """Return how many are coded: each segment that has left the window, and is not the newest token's."""
    return max(0, length - max(window, 1)) // SEGMENT * SEGMENT


@functools.cache
def signs() -> Tensor:
    """Return the ±1 by which each coordinate is multiplied before the Hadamard transforms, on the CPU."""
    with torch.inference_mode(False):
        return Rotation(MAX_DIMENSIONS, 0, True).signs(torch.device("cpu")).float()


def transform_lengths(dimensions: int) -> list[int]:
    """Return one for each bit of the head's size, the longest first."""
    return [1 << bit for bit in reversed(range(dimensions.bit_length())) if dimensions >> bit & 1]
