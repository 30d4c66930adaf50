"""Orders an index's candidates by their true vectors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_floats
from ._scoring import best_first, dense_scores, score_dtype, worst_score

Rerank = Tensor | Callable[[Tensor], Any]

_FACTORS = {1: 50, 2: 12, 3: 5, 4: 3}  # candidates for each result, by the number of levels
_PIECE_VALUES = 2**24


def count_candidates(k: int, bits: int) -> int:
    """Return how many hold nearly all of the true best ``k``. A short list needs more for each."""
    return _FACTORS[bits] * (k + 2) if k else 0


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


def reranked(
    queries: Tensor, candidates: Tensor, k: int, metric: str, rerank: Rerank
) -> tuple[Tensor, Tensor]:
    """Return the true scores and the ids [..., k] of the best of each query's candidates."""
    flat, listed = queries[None].flatten(0, -2).double(), candidates[None].flatten(0, -2)
    height = max(1, _PIECE_VALUES // max(1, listed.shape[1] * flat.shape[1]))
    pieces = zip(flat.split(height), listed.split(height), strict=True)
    scores = torch.cat([_scores(*piece, metric, rerank) for piece in pieces]).view(candidates.shape)
    scores, ids = best_first(scores, candidates, k, metric)
    return scores.to(score_dtype(queries.dtype)), ids
