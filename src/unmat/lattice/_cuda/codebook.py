"""What the launches of the kernels that read codes share."""

from typing import Any

import torch

from .._format import digits_from_zero

HALVES = (torch.float16, torch.bfloat16)
MAX_WIDTH = 120_000  # Beyond it, an integer product's sum could overflow 32 bits.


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
