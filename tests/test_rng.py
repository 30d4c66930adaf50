"""What a seed gives must never change, so it is pinned to the published generator."""

import pytest
import torch

from unmat._core.rng import uniforms


def splitmix64(state, count):
    for _ in range(count):
        word = state = (state + 0x9E3779B97F4A7C15) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        yield word ^ word >> 31


@pytest.mark.parametrize("seed", [0, 1, -1, 2**63 - 1])
def test_uniforms_are_splitmix64_from_the_mixed_seed(device, seed):
    assert next(splitmix64(0, 1)) == 0xE220A8397B1DCDAF
    (start,) = splitmix64(seed - 0x9E3779B97F4A7C15, 1)
    expected = [((word >> 12) + 0.5) / 2**52 for word in splitmix64(start, 50)]
    assert uniforms(seed, torch.arange(50, device=device)).tolist() == expected
