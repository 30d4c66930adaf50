"""``search``."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.checks import checked_count
from .._runtime import Backend, needs_derivative, without_autocast
from . import _ops
from ._functions import check_vectors
from ._matrix import LatticeMatrix

_SCORES_AT_ONCE, _LEAST_ROWS = 2**26, 2**14

# Takes some rows. Returns their scores [queries, rows], and any other such numbers to keep for the best.
Scores = Callable[[slice], list[Tensor]]


def _best(scores_of: Scores, queries: int, rows: int, k: int, largest: bool) -> list[Tensor]:
    """Return the indices [queries, k] of the best rows, and their part of all that ``scores_of`` gives."""
    height = max(k, 1, _SCORES_AT_ONCE // max(1, queries))
    best: list[Tensor] = []
    for top in range(0, max(rows, 1), height):
        scores, *others = scores_of(slice(top, top + height))
        scores, places = scores.topk(min(k, scores.shape[1]), largest=largest)
        found = [places + top if top else places, scores, *(other.gather(1, places) for other in others)]
        if best:
            found = [torch.cat(pair, 1) for pair in zip(best, found, strict=True)]
            kept = found[1].topk(k, largest=largest).indices
            found = [part.gather(1, kept) for part in found]
        best = found
    return best


def _largest_products(queries: Tensor, w: LatticeMatrix, k: int, backend: Backend | None) -> list[Tensor]:
    def products(rows: slice) -> list[Tensor]:
        return [_ops.multiply(queries, w._codes[rows], w._scales[rows], *w._rotation, False, backend)]

    return _best(products, len(queries), len(w), k, largest=True)


def _nearest(
    queries: Tensor, w: LatticeMatrix, k: int, is_cosine: bool, backend: Backend | None
) -> list[Tensor]:
    lengths, wide, has_gradient = w._row_lengths(backend), queries.double(), needs_derivative(queries)
    query_lengths = torch.linalg.vector_norm(wide if is_cosine else wide.detach(), dim=1, keepdim=True)
    divisors = query_lengths.masked_fill(query_lengths == 0, 1)
    units = wide / divisors

    def distances(rows: slice) -> list[Tensor]:
        codes, scales, own = w._codes[rows], w._scales[rows], lengths[rows]
        unit_scales = scales / own.masked_fill(own == 0, 1)
        if queries.dtype == torch.float64:  # A matrix's scales are float32.
            cosines = _ops.multiply(units, codes, torch.ones_like(scales), *w._rotation, False, backend)
            cosines = cosines * unit_scales
        else:
            cosines = _ops.multiply(units.float(), codes, unit_scales.float(), *w._rotation, False, backend)
        of_queries = cosines.detach(), units.detach(), query_lengths.detach()
        found = _ops.distances(*of_queries, codes, scales, own, *w._rotation, is_cosine, backend)
        return [found, cosines] if has_gradient else [found]

    indices, scores, *cosines = _best(distances, len(queries), len(w), k, largest=False)
    scores = scores if is_cosine else scores.square()
    if has_gradient:  # The expanded form has lost the value's digits, but not the gradient's.
        varying = -cosines[0]
        if not is_cosine:
            varying = wide.square().sum(1, keepdim=True) + 2 * divisors * lengths[indices] * varying
        scores = scores + (varying - varying.detach()).to(scores.dtype)
    return [indices, scores]


def search(
    queries: Tensor, w: LatticeMatrix, k: int, *, metric: str = "dot", backend: Backend | None = None
) -> tuple[Tensor, Tensor]:
    """Return the scores and indices [..., k] of the best rows of ``w.dequantize()`` for queries [..., K].

    The best come first: the largest for ``"dot"``, and the smallest for ``"sqeuclidean"`` and ``"cosine"``
    (1 − cos). Scores are float32, or float64 for such queries. The first search by a distance measures the
    rows, waits for the device, and keeps 8 bytes for each.

    >>> from unmat.lattice import quantize
    >>> rows = torch.randn(1000, 64)
    >>> search(rows[7], quantize(rows), 1, metric="cosine")[1]
    tensor([7])
    """
    check_vectors("queries", queries, w)
    k = checked_count("k", k, f"an integer from 0 to the {len(w)} rows of w", 0, len(w))
    if metric not in ("dot", "sqeuclidean", "cosine"):
        raise ValueError(f"metric must be 'dot', 'sqeuclidean' or 'cosine'; got {metric!r}.")
    shape = *queries.shape[:-1], k
    with without_autocast(queries.device):
        flat = queries[None].flatten(0, -2).to(torch.promote_types(queries.dtype, torch.float32))
        found = [
            _largest_products(piece, w, k, backend)
            if metric == "dot"
            else _nearest(piece, w, k, metric == "cosine", backend)
            for piece in flat.split(_SCORES_AT_ONCE // max(1, min(len(w), _LEAST_ROWS)))
        ]
        indices, scores = (
            found[0] if len(found) == 1 else (torch.cat(side) for side in zip(*found, strict=True))
        )
    return scores.view(shape), indices.view(shape)
