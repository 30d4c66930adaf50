"""What the launches of the kernels that read codes share."""

from typing import Any

import torch

from ..._runtime import cdiv, gpu
from .._format import digits_from_zero

HALVES = (torch.float16, torch.bfloat16)


def code_defines(bits: int) -> dict[str, Any]:
    """Return the macros of ``codebook.cuh``."""
    digits, offsets = digits_from_zero(bits)
    words = [
        sum(digit << 8 * (k % 4) + 4 * (k // 4) for k, digit in enumerate(row)) for row in digits.tolist()
    ]
    return dict(BITS=bits, NIBBLES=",".join(map(hex, words)), OFFSETS=",".join(map(str, offsets)))


def piece_blocks(bits: int) -> int:
    """Return how many adjacent blocks of a row a lane of the integer product takes at once."""
    return 4 if bits == 4 else 8


def spreading_bytes(limits: gpu.Limits, blocks: int) -> int:
    """Return the shared memory that leaves a multiprocessor room for only its share of a few blocks.

    With programmatic dependent launch, they would otherwise crowd onto those that the last kernel left idle.
    """
    share = cdiv(blocks, limits.multiprocessors)
    return 0 if limits.capability < gpu.HOPPER or share > 2 else limits.shared_bytes // (share + 1) + 1024
