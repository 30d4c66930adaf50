"""Random numbers as a function of a seed and a counter: the same on every device, with no global state."""

import torch
from torch import Tensor


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def _shifted(words: Tensor, bits: int) -> Tensor:
    return (words >> bits) & ((1 << (64 - bits)) - 1)


def _mixed(words: Tensor) -> Tensor:
    """SplitMix64's finaliser (Steele et al. 2014), in int64 arithmetic that wraps."""
    words = (words ^ _shifted(words, 30)) * _signed(0xBF58476D1CE4E5B9)
    words = (words ^ _shifted(words, 27)) * _signed(0x94D049BB133111EB)
    return words ^ _shifted(words, 31)


def uniforms(seed: int, counters: Tensor) -> Tensor:
    """Return a float64 number in (0, 1) for each int64 counter."""
    # Mixing the seed first keeps the streams of related seeds from being shifts of each other.
    start = _mixed(torch.full((), _signed(seed), dtype=torch.int64, device=counters.device))
    words = _mixed(start + (counters + 1) * _signed(0x9E3779B97F4A7C15))
    return (_shifted(words, 12).double() + 0.5) * 2.0**-52
