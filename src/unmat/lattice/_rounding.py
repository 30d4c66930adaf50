"""Finds codes by rounding, where the beam search would be too slow: for keys and values, as they arrive.

A lattice point's parities in the basis are its finest code, so its codes can be read off level by level. Most
blocks' nearest point has codes, and nearly all others have a neighbour that does. The beam takes the rest.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import _beam
from ._format import BLOCK, FINENESS, centre, codewords
from ._geometry import LATTICES, nearest

# A coordinate in the basis takes a byte. Those with codes are at most 120, and a root's at most 7.
LARGEST = 128
_ONES, _GATHERING = 0x0101010101010101, 0x0102040810204080
_BIAS = 128 * _ONES - 2**64  # Under it, no byte borrows from the next.
_PIECE_BLOCKS = 512


class Tables(NamedTuple):
    """The last two are ``_packed``."""

    inverse: Tensor  # of the basis
    roots: Tensor  # [240, 8]: from a point to its neighbours
    packed_roots: Tensor
    packed_words: Tensor


def _packed(points: Tensor, inverse: Tensor) -> Tensor:
    """Return Σ zₖ 256ᵏ of their coordinates in the basis. Sums of these are those of the points."""
    coordinates = (points[..., None] * inverse).sum(-2).round().clamp(-LARGEST, LARGEST).long()
    return (coordinates * 256 ** torch.arange(BLOCK, device=points.device)).sum(-1)


@functools.cache
def tables() -> Tables:
    """Return them on the CPU."""
    with torch.inference_mode(False):
        inverse = torch.tensor(LATTICES["E8"].basis, dtype=torch.float64, device="cpu").inverse().float()
        words = (codewords() / FINENESS).float()
        short = words[words.square().sum(1) == 2]
        roots = torch.cat([short, -short])
        return Tables(inverse, roots, _packed(roots, inverse), _packed(words, inverse))


def _read_off(packed: Tensor, words: Tensor, bits: int) -> tuple[list[Tensor], Tensor]:
    """Return the points' codes by level, and whether those add up to them."""
    rest, codes = packed + _BIAS, []
    for level in range(bits):
        codes.append((rest >> level & _ONES) * _GATHERING >> 56 & 255)
        rest -= (words << level)[codes[-1]]
    return codes, rest == _BIAS


def round_to_codes(blocks: Tensor, bits: int, search: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Return the codes [n, bits] of float32 blocks [n, 8] in units of their scale."""
    inverse, roots, packed_roots, words = (table.to(blocks.device) for table in tables())
    targets = (blocks + blocks.new_tensor(centre(bits))) / FINENESS
    points = nearest(targets)
    packed = _packed(points, inverse)
    for own in (~_read_off(packed, words, bits)[1]).nonzero()[:, 0].split(_PIECE_BLOCKS):
        has_codes = _read_off(packed[own, None] + packed_roots, words, bits)[1]
        gains = (targets[own] - points[own]) @ roots.T
        packed[own] += packed_roots[gains.masked_fill_(~has_codes, -torch.inf).argmax(1)]
    levels, has_codes = _read_off(packed, words, bits)
    codes = torch.stack(levels, 1).to(torch.uint8)
    if not has_codes.all():
        codes[~has_codes] = search(_beam.targets(blocks[~has_codes], _beam.shift(bits, blocks.device)), bits)
    return codes
