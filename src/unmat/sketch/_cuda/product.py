"""What the launches of the products share, as ``product.cuh`` and ``pieces.cuh`` are for their kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import Fields, Kernel, Launch, cdiv
from .._layout import GAUSSIAN, SEED_AT, Layout, Product, normal_quantiles

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Bound(NamedTuple):
    """A launch, and the scratch in which its pieces add up: their partial sums, and a counter for each."""

    launch: Launch
    partial_bytes: int
    parts: int


def bind_pieces(
    product: Product, kernel: Kernel, shape: tuple[int, int, int], cut: tuple[int, int],
    tiles: int, sums: int, **own: int,
) -> Bound:  # fmt: skip
    """Each of ``tiles`` is ``cut`` in pieces with a span of steps, and has so many ``sums`` to add up."""
    own.update(width=product.width, vectors=product.vectors, pieces=cut[0], span=cut[1], blocks=shape[0])
    size = (parts := tiles * cut[0] if cut[0] > 1 else 0) * sums * product.real_bytes
    launch = kernel.bind(product.device, *shape, **matrix_fields(product.layout), **own)
    return Bound(launch, size + -size % 256, parts)


def matrix_fields(layout: Layout) -> Fields:
    """Return those that describe a matrix, whatever its seed."""
    return dict(sketch_dim=layout.sketch_dim, bands=layout.bands, scale=layout.scale)


def kind_defines(kind: int) -> dict[str, Any]:
    """Return the macros of a kind of matrix."""
    defines = {"KIND": ("GAUSSIAN", "RADEMACHER", "SRHT", "SPARSE_SIGN")[kind]}
    if kind == GAUSSIAN:
        words = normal_quantiles(torch.device("cpu"))[: 2**15].to(torch.float16).view(torch.int64)
        defines["QUANTILES"] = ",".join(map(hex, words.tolist()))
    return defines


def needs_tf32(kind: int, dtype: torch.dtype) -> bool:
    """Say whether no 16-bit type holds both the entries and the vectors."""
    return dtype == torch.float32 or (kind == GAUSSIAN and dtype == torch.bfloat16)


def best_cut(tiles: int, steps: int, workers: int, overhead: int, most_rounds: int) -> tuple[int, int]:
    """Return the pieces and span that finish soonest, if a piece costs ``overhead`` steps more."""

    def duration(span: int) -> int:
        pieces = cdiv(steps, span)
        return cdiv(tiles * pieces, workers) * (span + overhead) + (overhead if pieces > 1 else 0)

    counts = [1, *(max(1, rounds * workers // tiles) for rounds in range(1, most_rounds + 1))]
    span = min((max(cdiv(steps, count), min(overhead, steps)) for count in counts), key=duration)
    return cdiv(steps, span), span


def seed_address(recipe: Tensor) -> int:
    """The kernels read the seed there, so that a captured call follows a reload."""
    return recipe.data_ptr() + 8 * SEED_AT * recipe.stride()[0]
