"""``search``."""

import torch
from torch import Tensor

from .._core.checks import checked_count
from .._runtime.backend import Backend
from .._runtime.precision import without_autocast
from . import _ops
from ._functions import check_vectors
from ._matrix import LatticeMatrix

_SCORES_AT_ONCE, _LEAST_ROWS = 2**26, 2**14


def _scores(
    queries: Tensor,
    w: LatticeMatrix,
    rows: slice,
    lengths: Tensor | None,
    metric: str,
    backend: Backend | None,
) -> Tensor:
    """Return numbers that rise with the similarity. Each metric's division or factor goes into the scales."""
    scales = w._scales[rows]
    if lengths is not None:
        lengths = lengths[rows]
        scales = scales / lengths.masked_fill(lengths == 0, 1) if metric == "cosine" else 2 * scales
    products = _ops.multiply(queries, w._codes[rows], scales, *w._rotation, False, backend)
    return (
        products.sub_(lengths.to(products.dtype).square())
        if lengths is not None and metric == "sqeuclidean"
        else products
    )


def _best(
    queries: Tensor, w: LatticeMatrix, k: int, lengths: Tensor | None, metric: str, backend: Backend | None
) -> tuple[Tensor, Tensor]:
    height = max(k, 1, _SCORES_AT_ONCE // max(1, len(queries)))
    scores, indices = _scores(queries, w, slice(height), lengths, metric, backend).topk(k)
    for top in range(height, len(w), height):
        more = _scores(queries, w, slice(top, top + height), lengths, metric, backend)
        more, places = more.topk(min(k, more.shape[1]))
        scores, kept = torch.cat((scores, more), 1).topk(k)
        indices = torch.cat((indices, places + top), 1).gather(1, kept)
    return scores, indices


def search(
    queries: Tensor, w: LatticeMatrix, k: int, *, metric: str = "dot", backend: Backend | None = None
) -> tuple[Tensor, Tensor]:
    """Return the scores and indices [..., k] of the best rows of ``w.dequantize()`` for queries [..., K].

    The best come first: the largest for ``"dot"``, and the smallest for ``"sqeuclidean"`` and ``"cosine"``
    (1 − cos). Scores are float32, or float64 for such queries. The first search by a distance measures the
    rows, waits for the device, and keeps 4 bytes for each.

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
        lengths = None if metric == "dot" else w._row_lengths(backend)
        if metric == "cosine":
            norms = torch.linalg.vector_norm(flat, dim=1, keepdim=True, dtype=torch.float64)
            flat = (flat / norms.masked_fill(norms == 0, 1)).to(flat.dtype)
        pieces = flat.split(_SCORES_AT_ONCE // max(1, min(len(w), _LEAST_ROWS)))
        found = [_best(piece, w, k, lengths, metric, backend) for piece in pieces]
        scores, indices = (
            found[0] if len(found) == 1 else (torch.cat(side) for side in zip(*found, strict=True))
        )
        if metric != "dot":
            scores = ((1 if metric == "cosine" else flat.square().sum(1, keepdim=True)) - scores).clamp(min=0)
    return scores.view(shape), indices.view(shape)
