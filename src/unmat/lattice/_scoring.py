"""What a search computes, in plain PyTorch. The kernels find the same rows without keeping the scores.

Every metric ranks rows by a float64 merit, the greater the better:
the row's factor × (the query's rotated vector · the row's integers) + the query's weight × the row's term.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import slices
from ._format import WIDTH_MULTIPLE, Rotation

METRICS = ("dot", "sqeuclidean", "cosine")  # Kernels take a metric's place here.
_MERITS_AT_ONCE, _LEAST_ROWS = 2**24, 2**14

Multiply = Callable[[Tensor, Tensor, Tensor, Rotation, None], Tensor]
Rotate = Callable[[Tensor, Rotation], Tensor]


class Rows(NamedTuple):
    """What is searched. Its tensors are contiguous, and those that follow the scales are optional.

    Rows with a ``centre`` are an index's. With ``"sqeuclidean"`` the codes are of each row less the centre.
    With the other metrics that is a direction, the codes are of what is at right angles to it, and
    ``heights`` are the parts along it. They are also ``stirred``, so an estimate may rule them out.
    """

    codes: Tensor
    scales: Tensor
    lengths: Tensor | None  # float64, of what is coded. For the cosine, None says that the rows are units.
    heights: Tensor | None  # float64
    centre: Tensor | None  # float64 [features]
    allowed: Tensor | None  # bool, and perhaps longer than the rest
    ids: Tensor | None  # what to return in place of the rows' numbers


def check_metric(metric: str) -> None:
    """Refuse an unknown metric."""
    if metric not in METRICS:
        raise ValueError(f"metric must be 'dot', 'sqeuclidean' or 'cosine'; got {metric!r}.")


def score_dtype(of_queries: torch.dtype) -> torch.dtype:
    """Return the type of their scores."""
    return torch.float64 if of_queries is torch.float64 else torch.float32


def units(vectors: Tensor) -> Tensor:
    """Return them at length 1, but for those of zeros."""
    lengths = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors / lengths.masked_fill(lengths == 0, 1)


def about_centre(vectors: Tensor, centre: Tensor | None, metric: str) -> tuple[Tensor, Tensor]:
    """Return the float64 part of rows or queries that meets the codes, and their heights or weights."""
    x = units(vectors.double()) if metric == "cosine" else vectors.double()
    if metric == "sqeuclidean":
        return x if centre is None else x - centre, x.new_ones(len(x))
    if centre is None:
        return x, x.new_zeros(len(x))
    heights = x @ centre
    return x - heights[:, None] * centre, heights


def stirred(x: Tensor, rotation: Rotation, rotate: Rotate) -> tuple[Tensor, Rotation]:
    """Return vectors rotated and dealt out to all runs of 64, and the rotation that is still to follow.

    One Hadamard transform leaves a sparse vector far from Gaussian, and does not mix its segments.
    """
    dealt = rotate(x, rotation).unflatten(1, (WIDTH_MULTIPLE, -1)).mT.flatten(1)
    return dealt, rotation._replace(features=rotation.width)


def dense_scores(queries: Tensor, rows: Tensor, metric: str) -> Tensor:
    """Return the scores [T, n] of queries [T, K] with their own rows [T, n, K]."""
    if metric == "sqeuclidean":
        return (queries[:, None] - rows).square().sum(2)
    if metric == "cosine":
        return 1 - torch.linalg.vecdot(units(queries)[:, None], units(rows))
    return torch.linalg.vecdot(queries[:, None], rows)


def worst_score(metric: str) -> float:
    """Return the score that stands beside the id −1."""
    return -math.inf if metric == "dot" else math.inf


def best_first(scores: Tensor, ids: Tensor, k: int, metric: str) -> tuple[Tensor, Tensor]:
    """Return the best ``k`` of each query's results. Ties keep their order, and ids of −1 come last."""
    keys = (-scores if metric == "dot" else scores).detach().nan_to_num(0).masked_fill(ids < 0, math.inf)
    places = keys.argsort(dim=-1, stable=True)[..., :k]
    return scores.gather(-1, places), ids.gather(-1, places)


def _merits(products: Tensor, weights: Tensor, rows: Rows, own: slice, metric: str) -> Tensor:
    if rows.heights is not None:
        products += weights[:, None] * rows.heights[own]
    if rows.lengths is not None and metric == "sqeuclidean":
        products -= rows.lengths[own].square() / 2
    if rows.lengths is not None and metric == "cosine":
        products /= rows.lengths[own].masked_fill(rows.lengths[own] == 0, 1)
    return products if rows.allowed is None else products.masked_fill_(~rows.allowed[own], -math.inf)


def _search_together(
    queries: Tensor, rows: Rows, rotation: Rotation, k: int, metric: str, rotate: Rotate, multiply: Multiply
) -> tuple[Tensor, Tensor]:
    x, weights = about_centre(queries, rows.centre, metric)
    is_lost = ~x.isfinite().all(1, keepdim=True)
    x, weights = x.masked_fill(is_lost, 0), weights.masked_fill(is_lost[:, 0], 0)
    if rows.centre is not None:
        x, rotation = stirred(x, rotation, rotate)
    best, found = x.new_full((len(x), k), -math.inf), x.new_full((len(x), k), -1, dtype=torch.int64)
    height = max(k, _MERITS_AT_ONCE // len(x))
    for own in slices(len(rows.codes), height):
        products = multiply(x, rows.codes[own], rows.scales[own], rotation, None)
        merits, places = _merits(products, weights, rows, own, metric).topk(min(k, products.shape[1]))
        best, kept = torch.cat([best, merits], 1).topk(k)
        found = torch.cat([found, places + own.start], 1).gather(1, kept)
    is_missing, scores = best == -math.inf, best
    if metric != "dot":
        scores = (1 - best if metric == "cosine" else x.square().sum(1, keepdim=True) - 2 * best).clamp(min=0)
    scores = scores.masked_fill(is_lost, math.nan).masked_fill(is_missing, worst_score(metric))
    ids = found if rows.ids is None else rows.ids[found]
    return scores.to(score_dtype(queries.dtype)), ids.masked_fill(is_missing, -1)


def search_by_products(
    queries: Tensor, rows: Rows, rotation: Rotation, k: int, metric: str, rotate: Rotate, multiply: Multiply
) -> tuple[Tensor, Tensor]:
    """Return the scores and ids [T, k] of the best rows, from a backend's float64 products."""
    pieces = queries.split(max(1, _MERITS_AT_ONCE // max(k, min(len(rows.codes), _LEAST_ROWS))))
    found = [_search_together(piece, rows, rotation, k, metric, rotate, multiply) for piece in pieces]
    return torch.cat([scores for scores, _ in found]), torch.cat([ids for _, ids in found])
