"""How a key is cut into subvectors, and how their codes are packed into bytes."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import cdiv


class Codec(NamedTuple):
    """No code straddles two bytes, so that one table lookup scores a whole byte."""

    subvectors: int
    bits: int
    size: int  # of a subvector
    augmented: bool  # whether centroids have the extra coordinate of the "ip" metric

    @classmethod
    def of(cls, centroids: torch.Size, dimensions: int) -> "Codec":
        """Read it off the shape of centroids [B, Hkv, m, 2^bits, size + augmented]."""
        _, _, subvectors, count, size = centroids
        bits, is_augmented = count.bit_length() - 1, size * subvectors > dimensions
        return cls(subvectors, bits, dimensions // subvectors, is_augmented)

    @property
    def per_byte(self) -> int:
        """The codes in a byte."""
        return min(8 // self.bits, self.subvectors)

    @property
    def width(self) -> int:
        """The bytes of a key: 1, 2, 4 or a multiple of 8, so that it is read in whole words."""
        used = cdiv(self.subvectors, self.per_byte)
        return used if used <= 2 else 4 if used <= 4 else used + -used % 8

    def _shifts(self, device: torch.device) -> Tensor:
        return torch.arange(0, self.per_byte * self.bits, self.bits, dtype=torch.uint8, device=device)

    def pack(self, codes: Tensor) -> Tensor:
        """Return the bytes [..., width] of uint8 ``codes`` [..., m]."""
        padded = torch.nn.functional.pad(codes, (0, self.width * self.per_byte - self.subvectors))
        parts = padded.unflatten(-1, (self.width, self.per_byte)) << self._shifts(codes.device)
        return parts.sum(-1, dtype=torch.uint8)

    def unpack(self, packed: Tensor) -> Tensor:
        """Undo ``pack``."""
        parts = packed[..., None] >> self._shifts(packed.device) & (1 << self.bits) - 1
        return parts.flatten(-2)[..., : self.subvectors]

    def split(self, keys: Tensor, phi: Tensor | None) -> Tensor:
        """Return the float32 points [B, Hkv, n, m, ...] that are coded. ``phi`` [B, Hkv, m] augments them."""
        points = keys.float().unflatten(-1, (self.subvectors, self.size))
        if phi is None:
            return points
        extra = (phi[:, :, None] - points.square().sum(-1)).clamp(min=0).sqrt()
        return torch.cat([points, extra[..., None]], -1)
