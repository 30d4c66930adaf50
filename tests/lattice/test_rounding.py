"""Codes found by rounding, against the best of all codes and against the beam search."""

import pytest
import torch

from unmat.lattice import _beam, _cpu, _rounding
from unmat.lattice._encoding import UNITS
from unmat.lattice._format import FINENESS, MAX_BITS, centre, codewords


def squared_errors(blocks, codes):
    bits = codes.shape[1]
    integers = sum(2**level * codewords()[codes[:, level].long()] for level in range(bits))
    return (integers - torch.tensor(centre(bits)) - blocks).square().sum(1)


def gaussian_blocks(count, bits):
    return torch.randn(count, 8) * FINENESS / UNITS[bits]


def test_it_nearly_always_finds_the_best_of_all_codes():
    blocks = gaussian_blocks(300, 2)
    points = (codewords()[:, None] + 2 * codewords()).view(-1, 8) - torch.tensor(centre(2))
    best = torch.cdist(blocks.double(), points.double()).amin(1).square()
    found = squared_errors(blocks, _rounding.round_to_codes(blocks, 2, _cpu.encode))
    assert (found < best + 1e-3).float().mean() > 0.93
    assert found.mean() < 1.01 * best.mean()


@pytest.mark.parametrize("size", [1, 3, 12])
@pytest.mark.parametrize("bits", [2, 3, 4])
def test_it_is_as_near_as_the_beam_search_however_large_the_blocks(bits, size):
    blocks = size * gaussian_blocks(2000, bits)
    searched = _cpu.encode(_beam.targets(blocks, _beam.shift(bits, "cpu")), bits)
    found = squared_errors(blocks, _rounding.round_to_codes(blocks, bits, _cpu.encode))
    assert found.mean() <= 1.005 * squared_errors(blocks, searched).mean()


def test_no_clamped_point_passes_for_one_that_has_codes():
    inverse, roots, *_ = _rounding.tables()
    reach = (2**MAX_BITS - 1) * (codewords() / FINENESS @ inverse).abs().max() + (roots @ inverse).abs().max()
    assert reach < _rounding.LARGEST <= 255 - reach
