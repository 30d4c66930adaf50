"""The terms of the encoder's beam search, which every implementation shares.

It works on integers whose squares float32 holds exactly, so all find the same codes for the same targets.
"""

import functools

import torch
from torch import Tensor

from ._format import FINENESS, centre, codewords

WIDTH = 8
INDEX_MASK = 0xFFF  # These bits of a distance give way to the parent and the code, which also settles ties.

RESOLUTION = 4  # steps to each of a weight's integers
REACH = 20 * FINENESS * RESOLUTION  # beyond the furthest codeword


@functools.cache
def _mean() -> Tensor:
    return (RESOLUTION * codewords().sum(0) + 128) // 256


@functools.cache
def centred_codewords() -> Tensor:
    """Return float32 [256, 8] on the CPU. About their mean, the later levels add nothing on average."""
    return (RESOLUTION * codewords() - _mean()).float()


def shift(bits: int, device: torch.device) -> Tensor:
    """Return what takes a block from the format's centre to that of the centred codewords."""
    return (RESOLUTION * torch.tensor(centre(bits), device="cpu") - (2**bits - 1) * _mean()).to(device)


def targets(blocks: Tensor, shift: Tensor) -> Tensor:
    """Return the search's float32 input for blocks [..., 8] in units of their row's scale."""
    return (blocks * RESOLUTION).round_().clamp_(-REACH, REACH).add_(shift).float().contiguous()
