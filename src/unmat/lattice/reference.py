"""The lattice matrix's operations in plain PyTorch, written to be read."""

import torch
from torch import Tensor

from .._core.batches import any_batch
from .._core.hadamard import transform
from . import _beam
from ._backend import Product, Sizes, one_by_one
from ._format import BLOCK, Rotation, centre, codewords
from ._scoring import Rows, search_by_products

_PIECE_VALUES = 2**22

# A rotated coordinate can be 32 times a vector's largest. Past this, float32 and bfloat16 could not hold it.
NEAR_OVERFLOW = 2.0**121


def rotate(x: Tensor, rotation: Rotation, back: bool = False) -> Tensor:
    """Take float32 or float64 vectors [T, features] to [T, width], or back."""
    if not back:
        x = torch.nn.functional.pad(x, (0, rotation.width - rotation.features))
    if rotation.mixes:
        signs = rotation.signs(x.device)
        parts = (x if back else x * signs).split(rotation.transform_lengths(), 1)
        x = torch.cat([transform(part, "reference") for part in parts], 1)
        x = x * signs if back else x
    return x[:, : rotation.features].contiguous() if back else x


def decode(codes: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    words, bits = codewords().to(codes.device), codes.shape[2]
    total = -torch.tensor(centre(bits), device=codes.device)
    for level in range(bits):
        total = total + 2**level * words[codes[:, :, level].long()]
    integers = total.flatten(1).to(dtype)
    return integers if scales is None else integers * scales[:, None]


def _search(targets: Tensor, bits: int) -> Tensor:
    words = _beam.centred_codewords().to(targets.device).double()
    residuals, paths = targets[:, None].double(), targets.new_empty(len(targets), 1, 0, dtype=torch.int64)
    for level in reversed(range(bits)):
        steps = 2**level * words
        distances = residuals.square().sum(2, keepdim=True) - 2 * residuals @ steps.T + steps.square().sum(1)
        keys = distances.flatten(1).float().view(torch.int32) & ~_beam.INDEX_MASK
        keys |= torch.arange(keys.shape[1], device=keys.device)
        best = keys.topk(_beam.WIDTH, largest=False).indices[:, :, None]
        parents, codes = best // 256, best % 256
        residuals = residuals.take_along_dim(parents, 1) - steps[codes[:, :, 0]]
        paths = torch.cat((codes, paths.take_along_dim(parents, 1)), 2)
    return paths[:, 0].to(torch.uint8)


def encode(targets: Tensor, bits: int) -> Tensor:
    """Return the codes [count, bits] of ``_beam.targets`` [count, 8], searching from the coarsest level."""
    return torch.cat([_search(piece, bits) for piece in targets.split(_PIECE_VALUES // (256 * _beam.WIDTH))])


def _pieces(codes: Tensor, scales: Tensor) -> list[tuple[Tensor, Tensor]]:
    rows = max(1, _PIECE_VALUES // (BLOCK * codes.shape[1]))
    return list(zip(codes.split(rows), scales.split(rows), strict=True))


@any_batch
def multiply(x: Tensor, codes: Tensor, scales: Tensor, rotation: Rotation, bias: Tensor | None) -> Tensor:
    scales = scales.view(torch.float32)
    rotated = rotate(x.double(), rotation)
    y = torch.cat([rotated @ decode(*piece, torch.float64).T for piece in _pieces(codes, scales)], 1)
    return (y if bias is None else y + bias).to(x.dtype)


def prepare(sizes: Sizes) -> Product:
    return one_by_one(sizes, multiply)


@any_batch
def multiply_back(y: Tensor, codes: Tensor, scales: Tensor, rotation: Rotation) -> Tensor:
    pieces, total = _pieces(codes, scales), y.new_zeros(len(y), rotation.width, dtype=torch.float64)
    for part, piece in zip(y.split(len(pieces[0][0]), 1), pieces, strict=True):
        total += part.double() @ decode(*piece, torch.float64)
    return rotate(total, rotation, back=True).to(y.dtype)


def search(queries: Tensor, rows: Rows, rotation: Rotation, k: int, metric: str) -> tuple[Tensor, Tensor]:
    return search_by_products(queries, rows, rotation, k, metric, rotate, multiply)


def coded_products(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Tensor:
    """Return float32 products [rows of a, rows of b] of the rotated weights, by the two-sided table."""
    words = codewords().to(a.device).double()
    centre_a, centre_b = (words.new_tensor(centre(codes.shape[2])) for codes in (a, b))
    # With a share of its side's centre taken from each level, the pairs of levels sum to the product.
    table = (words - centre_a / (2 ** a.shape[2] - 1)) @ (words - centre_b / (2 ** b.shape[2] - 1)).T
    products = words.new_zeros(len(a), len(b))
    for row, codes in zip(products, a.long(), strict=True):
        for i in range(a.shape[2]):
            for j in range(b.shape[2]):
                row += 2 ** (i + j) * table[codes[:, i], b[:, :, j].long()].sum(1)
    return products.round().float() * a_scales[:, None] * b_scales
