"""Orders an index's candidates by their true vectors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_floats
from ._scoring import best_first, dense_scores, score_dtype, worst_score

Rerank = Tensor | Callable[[Tensor], Any]
Estimate = Callable[[Tensor, int], tuple[Tensor, Tensor]]  # gives so many candidates for each query

_FACTORS = {1: 50, 2: 12, 3: 5, 4: 3}  # first candidates for each result and for two more, by the bits
_PIECE_VALUES = 2**24
_MOST_CANDIDATES = 1024  # to which a list grows. A GPU is slow for more.
_DEVIATIONS = 2


def check_rerank(rerank: Rerank, dim: int) -> None:
    """Require a function, or a table of vectors."""
    if isinstance(rerank, Tensor):
        check_floats("rerank", rerank)
        if rerank.dim() != 2 or rerank.shape[1] != dim:
            raise ValueError(
                f"rerank must be [ids, {dim}], a vector for each id; got shape {tuple(rerank.shape)}."
            )
    elif not callable(rerank):
        kind = type(rerank).__name__
        raise TypeError(f"rerank must be a tensor of vectors by id, or a function of ids; got {kind}.")


def _true_vectors(rerank: Rerank, ids: Tensor, dim: int) -> Tensor:
    """The ids ascend."""
    if not isinstance(rerank, Tensor):
        vectors = torch.as_tensor(rerank(ids))
    elif (largest := int(ids[-1])) < len(rerank):
        vectors = rerank[ids.to(rerank.device)]
    else:
        raise ValueError(f"rerank has {len(rerank)} rows, and so none for the id {largest}.")
    if vectors.shape != (len(ids), dim):
        raise ValueError(
            f"rerank must return [{len(ids)}, {dim}] for {len(ids)} ids; got shape {tuple(vectors.shape)}."
        )
    if not vectors.isfinite().all():
        raise ValueError("rerank gave vectors that hold NaN or an infinity.")
    return vectors.to(ids.device)


def _scores(queries: Tensor, candidates: Tensor, metric: str, rerank: Rerank) -> Tensor:
    scores, is_real = queries.new_full(candidates.shape, worst_score(metric)), candidates >= 0
    ids = candidates[is_real].unique()
    if not len(ids):
        return scores
    vectors = _true_vectors(rerank, ids, queries.shape[1])[torch.searchsorted(ids, candidates)]
    return dense_scores(queries, vectors.double(), metric).where(is_real, scores)


def _best_of(
    queries: Tensor, estimate: Estimate, count: int, k: int, metric: str, rerank: Rerank
) -> tuple[Tensor, Tensor]:
    """The candidates show how far off a query's estimates are, and so whether a later row might belong."""
    estimates, candidates = estimate(queries, count)
    height = max(1, _PIECE_VALUES // max(1, count * queries.shape[1]))
    pieces = zip(queries.double().split(height), candidates.split(height), strict=True)
    scores = torch.cat([_scores(*piece, metric, rerank) for piece in pieces])
    best, ids = best_first(scores, candidates, k, metric)
    if not 0 < count < _MOST_CANDIDATES:
        return best, ids
    deviations = (scores - estimates).square().mean(1).sqrt()  # NaN where no more rows can be returned
    leads = (best[:, -1] - estimates[:, -1]) * (1 if metric == "dot" else -1)
    unsure = (leads < _DEVIATIONS * deviations).nonzero()[:, 0]
    if not len(unsure):
        return best, ids
    better = _best_of(queries[unsure], estimate, min(4 * count, _MOST_CANDIDATES), k, metric, rerank)
    return best.index_copy(0, unsure, better[0]), ids.index_copy(0, unsure, better[1])


def reranked(
    queries: Tensor, estimate: Estimate, k: int, bits: int, metric: str, rerank: Rerank
) -> tuple[Tensor, Tensor]:
    """Return the true scores and the ids [..., k] of the best of each query's candidates."""
    count, shape = _FACTORS[bits] * (k + 2) if k else 0, (*queries.shape[:-1], k)
    scores, ids = _best_of(queries[None].flatten(0, -2), estimate, count, k, metric, rerank)
    return scores.to(score_dtype(queries.dtype)).reshape(shape), ids.reshape(shape)
