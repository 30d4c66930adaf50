"""Nested-lattice codes in plain PyTorch, written to be read. Blocks are [count, dimension]."""

import torch
from torch import Tensor

from .._geometry import indices_of, nearest
from .code import LARGEST, Code
from .pairing import Pairing


def nearest_points(x: Tensor) -> Tensor:
    """Return the lattice point that is nearest to each block, or NaN unless the block is finite."""
    points = nearest(x.double()).masked_fill(~x.isfinite().all(1, keepdim=True), torch.nan)
    return points.to(torch.promote_types(x.dtype, torch.float32))


def _units(retries: Tensor, code: Code) -> Tensor:
    first, second, third = code.units
    ones = torch.ones_like(retries, dtype=torch.float64)
    units = torch.where(retries % 3 == 0, first * ones, torch.where(retries % 3 == 1, second * ones, third))
    return units * ((retries.long() // 3 + 1023).clamp(0, 2047) << 52).view(
        torch.float64
    )  # an exact power of two


def encode(x: Tensor, code: Code) -> Tensor:
    """Return codes [count, levels + 1], each block's with the fewest retries that avoid an overload."""
    x = x.double()
    largest = x.abs().amax(1)
    codes = x.new_zeros(len(x), code.levels + 1, dtype=code.index_dtype)
    codes[:, -1] = -1
    (waiting,) = (largest < LARGEST).nonzero(as_tuple=True)
    retries = (3 * (largest[waiting] / (code.reach * code.scale)).log2()).clamp(min=0).long()  # at the least
    while len(waiting):
        point, indices = nearest(x[waiting] / _units(retries, code)[:, None]), []
        for _ in range(code.levels):
            indices.append(indices_of(point, code.q))
            point = nearest(point, code.q)
        codes[waiting] = torch.stack((*indices, retries), 1).to(codes.dtype)
        overloads = (point != 0).any(1)
        waiting, retries = waiting[overloads], retries[overloads] + 1
    return codes


def decode(codes: Tensor, codebook: Tensor, code: Code, dtype: torch.dtype) -> Tensor:
    indices, retries = codes[..., :-1].long(), codes[..., -1]
    known = indices.clamp(0, code.entries - 1)
    integers = sum(code.q**level * codebook[known[..., level]].double() for level in range(code.levels))
    factors = _units(retries, code).masked_fill((known != indices).any(-1) | (retries < 0), torch.nan)
    return (integers * factors[..., None] / code.denominator).flatten(-2).to(dtype)


def dot(queries: Tensor, codes: Tensor, codebook: Tensor, code: Code, pairing: Pairing) -> Tensor:
    is_coded = not queries.is_floating_point()
    left = decode(queries, codebook, code, torch.float64) if is_coded else queries.double()
    products = torch.einsum("...k,...k->...", left, decode(codes, codebook, code, torch.float64))
    return products.to(torch.float32 if is_coded else queries.dtype).contiguous()
