"""The lattices: their bases, nearest points (Conway and Sloane, 1982) and Voronoi codebooks.

Of equally near points, the first in lexicographic order wins. That rule is exact in any precision,
and a shift by a lattice vector does not change it, which nested codes rely on.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

_CODEBOOK_PIECE = 2**16


class Lattice(NamedTuple):
    """``basis`` holds one vector to a row. Times ``denominator``, all coordinates are integers."""

    dimension: int
    denominator: int
    basis: tuple[tuple[float, ...], ...]


def _checkerboard_basis(dimension: int) -> list[tuple[float, ...]]:
    steps = [tuple(float((k == row) - (k == row - 1)) for k in range(dimension)) for row in range(dimension)]
    return [(2.0, *steps[0][1:]), *steps[1:]]


LATTICES = {
    "E8": Lattice(8, 2, (*_checkerboard_basis(8)[:7], (0.5,) * 8)),
    "D4": Lattice(4, 1, tuple(_checkerboard_basis(4))),
    "Z": Lattice(1, 1, ((1.0,),)),
}


def checked_lattice(name: str) -> Lattice:
    """Look a lattice up by its name."""
    if not isinstance(name, str) or name not in LATTICES:
        raise ValueError(f"lattice must be 'E8', 'D4' or 'Z'; got {name!r}.")
    return LATTICES[name]


def _nearest_integers(x: Tensor, q: int) -> Tensor:
    below = (x / q).floor()
    return below + (x - q * below > q / 2)


def _nearest_with_even_sum(x: Tensor, q: int) -> Tensor:
    point = _nearest_integers(x, q)
    error, dimension = x - q * point, x.shape[-1]
    # An odd sum is mended where rounding was worst. Among equals, the first step down beats the last step up.
    places = torch.arange(dimension, device=x.device)
    preference = torch.where(error <= 0, 2 * dimension - places, places + 1)
    preference = preference * (error.abs() == error.abs().amax(-1, keepdim=True))
    is_moved = (preference == preference.amax(-1, keepdim=True)) & (point.sum(-1, keepdim=True) % 2 != 0)
    return point + is_moved * torch.where(error <= 0, -1, 1)


def nearest(x: Tensor, q: int = 1) -> Tensor:
    """Return Q(x / q) for float64 blocks [..., dimension]. No tie is lost to the division."""
    if x.shape[-1] == 1:
        return _nearest_integers(x, q)
    whole = _nearest_with_even_sum(x, q)
    if x.shape[-1] == 4:
        return whole
    half = _nearest_with_even_sum(x - q / 2, q) + 0.5
    to_half, to_whole = x - q * half, x - q * whole
    lead = ((to_half - to_whole) * (to_half + to_whole)).sum(-1, keepdim=True)
    return torch.where((lead > 0) | ((lead == 0) & (whole[..., :1] < half[..., :1])), whole, half)


def indices_of(points: Tensor, q: int) -> Tensor:
    """Return the index Σ bₖ qᵏ of the digits b = G⁻¹ point mod q."""
    (lattice,) = (lattice for lattice in LATTICES.values() if lattice.dimension == points.shape[-1])
    inverse = torch.linalg.inv(torch.tensor(lattice.basis, dtype=torch.float64, device="cpu"))
    digits = (points @ inverse.to(points.device)).round().long() % q
    return (digits * q ** torch.arange(lattice.dimension, device=points.device)).sum(-1)


@functools.lru_cache(maxsize=8)
def codebook(lattice: Lattice, q: int) -> Tensor:
    """Return c(b) = G b − q Q(G b / q) for each index, times the denominator, on the CPU."""
    with torch.device("cpu"), torch.inference_mode(False):
        basis, powers = torch.tensor(lattice.basis, dtype=torch.float64), q ** torch.arange(lattice.dimension)
        pieces = []
        for indices in torch.arange(q**lattice.dimension).split(_CODEBOOK_PIECE):
            points = (indices[:, None] // powers % q).double() @ basis
            words = lattice.denominator * (points - q * nearest(points, q))
            pieces.append(words.to(torch.int32 if lattice.dimension == 1 else torch.int8))
        return torch.cat(pieces)
