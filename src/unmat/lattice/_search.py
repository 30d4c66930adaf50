"""``search``."""

from typing import Any

import torch
from torch import Tensor

from .._core.checks import checked_count
from .._runtime import Backend, aligned, define_op, needs_derivative, vmap_rule, without_autocast
from .._runtime.torch_compat import unsafe_view
from . import _ops
from ._backend import backend_for
from ._format import Rotation
from ._functions import check_vectors
from ._matrix import LatticeMatrix
from ._scoring import Rows, check_metric, dense_scores, score_dtype, units, worst_score


def _empty_results(queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    scores = queries.new_empty(*queries.shape[:-1], k, dtype=score_dtype(queries.dtype))
    return scores, torch.empty_like(scores, dtype=torch.int64)


def find_best_rows(
    queries: Tensor, rows: Rows, rotation: Rotation, k: int, metric: str, backend: str | None
) -> tuple[Tensor, Tensor]:
    """Do the work of ``best_rows``, for ordinary tensors and aligned codes."""
    search_rows = backend_for(backend, queries.device).search
    if not (k and queries.numel() and rows.codes.numel()):
        scores, ids = _empty_results(queries, k)
        if not len(rows.codes):
            return scores.fill_(worst_score(metric)), ids.fill_(-1)
        return scores.fill_(metric == "cosine"), ids.copy_(torch.arange(k, device=ids.device))
    if queries.dim() == 2:
        return search_rows(queries, rows, rotation, k, metric)
    scores, ids = search_rows(queries.reshape(-1, rotation.features), rows, rotation, k, metric)
    return unsafe_view(scores, (*queries.shape[:-1], k)), unsafe_view(ids, (*queries.shape[:-1], k))


@define_op(
    "_lattice_search(Tensor queries, Tensor codes, Tensor scales, Tensor? lengths, Tensor? heights, "
    "Tensor? centre, Tensor? allowed, Tensor? ids, SymInt seed, bool mixes, SymInt k, str metric, "
    "str? backend) -> (Tensor, Tensor)",
    lambda queries, *arguments: _empty_results(queries, arguments[9]),
)
def best_rows(queries: Tensor, codes: Tensor, scales: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """The tensors after the queries are ``Rows``."""
    *others, seed, mixes, k, metric, backend = arguments
    rows, rotation = (
        Rows(aligned(codes), scales.contiguous(), *others),
        Rotation(queries.shape[-1], seed, mixes),
    )
    return find_best_rows(queries, rows, rotation, k, metric, backend)


torch.library.register_vmap("unmat::_lattice_search", vmap_rule(best_rows))


def with_derivative_of(varying: Tensor, scores: Tensor) -> Tensor:
    """Return the scores, linked to a formula for them that may lack a constant or some digits."""
    return scores + (varying - varying.detach()).to(scores.dtype)


def _varying_scores(
    queries: Tensor, w: LatticeMatrix, indices: Tensor, metric: str, backend: Backend | None
) -> Tensor:
    """Return the scores [T, k] of those rows, for ``with_derivative_of``."""
    (count, k), features = indices.shape, queries.shape[1]
    if k * features <= len(w):
        rows = w[indices.flatten()].dequantize(torch.float64, backend=backend)
        return dense_scores(queries, rows.view(count, k, features), metric)
    x = units(queries) if metric == "cosine" else queries
    products = _ops.multiply(x, w._codes, w._scales, *w._rotation, False, backend).gather(1, indices)
    if metric == "cosine":
        lengths = w._row_lengths(backend)[indices]
        return -products / lengths.masked_fill(lengths == 0, 1)
    return products if metric == "dot" else queries.square().sum(1, keepdim=True) - 2 * products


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
    check_metric(metric)
    lengths = None if metric == "dot" else w._row_lengths(backend)
    rows, has_derivative = (
        Rows(w._codes, w._scales, lengths, None, None, None, None),
        needs_derivative(queries),
    )
    scores, indices = best_rows(
        queries.detach() if has_derivative else queries, *rows, *w._rotation[1:], k, metric, backend
    )
    if has_derivative:
        with without_autocast(queries.device):
            flat = queries[None].flatten(0, -2).double()
            varying = _varying_scores(flat, w, indices.view(len(flat), k), metric, backend).view(scores.shape)
        scores = with_derivative_of(varying, scores)
    return scores, indices
