"""Points in the form that every implicit path uses: a cost is two offsets and a multiple of a dot product."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.costs import unit_vectors
from ._problem import Problem, Settings

MAX_WHOLE_COSTS = 1 << 22  # 32 MiB in float64


def fits_whole(shape: tuple[int, int, int], depth: int) -> bool:
    """Whether the matrices of implicit problems are small, or no more than a few times their points."""
    batch, n, m = shape
    return batch * n * m <= MAX_WHOLE_COSTS or (MAX_WHOLE_COSTS > 0 and n * m <= 4 * (n + m) * max(depth, 16))


def _centre(vectors: Tensor, live: Tensor | None, exact_in: torch.dtype | None) -> Tensor:
    if live is None:
        mean = vectors.mean(1, keepdim=True)
    else:
        mean = vectors.sum(1, keepdim=True) / live.sum(1, keepdim=True).clamp_(min=1)
    if exact_in is None:
        return mean
    # The difference of two numbers within a factor of two needs no more digits than they have.
    # A coordinate that ranges wider than that gains little from being centred.
    mean = mean.to(exact_in).to(vectors.dtype)
    least, most = (vectors if live is None else torch.where(live, vectors, mean)).aminmax(dim=1, keepdim=True)
    half, twice = mean / 2, mean * 2
    return torch.where((least >= torch.minimum(half, twice)) & (most <= torch.maximum(half, twice)), mean, 0)


class Points(NamedTuple):
    """``cost[i, j] = offset(x[i]) + offset(y[j]) + factor * x[i] · y[j]``, the cost that is minimised.

    A point that takes no part is zero. One with a NaN or infinite coordinate has a NaN offset.
    """

    vectors: Tensor  # [B, N + M, D]: x, then y
    n: int
    factor: float
    metric: str
    short: bool  # the vectors have no more digits than a float16

    @classmethod
    def of(cls, problem: Problem, settings: Settings, dtype: torch.dtype) -> "Points":
        """Centre the points for ``sqeuclidean``, to keep products small, or scale them for ``cosine``."""
        q, k, metric = problem.first, problem.second, settings.metric
        assert k is not None
        vectors = q.new_empty(len(q), q.shape[1] + k.shape[1], q.shape[2], dtype=dtype)
        vectors[:, : q.shape[1]], vectors[:, q.shape[1] :] = q, k
        sides = problem.live()
        live = None if sides is None else torch.cat(sides, 1)[:, :, None]
        if live is not None:
            vectors.masked_fill_(~live, 0)
        short = q.dtype == k.dtype and q.dtype in (torch.float16, torch.bfloat16)
        short = short and dtype != torch.float64 and metric != "cosine"
        if metric == "cosine":
            vectors = unit_vectors(vectors)
        elif metric == "sqeuclidean":
            vectors -= _centre(vectors, live, q.dtype if short else None)
            if live is not None:
                vectors *= live
        factor = {"sqeuclidean": -2.0, "cosine": -1.0, "dot": 1.0}[metric]
        return cls(vectors, q.shape[1], -factor if settings.maximize else factor, metric, short)

    def split(self, of_both: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows' and the columns' parts of [B, N + M, ...]."""
        return of_both[:, : self.n], of_both[:, self.n :]

    def offsets(self, norms: Tensor) -> Tensor:
        """Return the offsets [B, N + M] from the vectors' float64 norms."""
        if self.metric == "sqeuclidean":
            return (norms.square() * (-self.factor / 2)).nan_to_num_(math.nan, math.nan, math.nan)
        return 0 * norms if self.metric == "dot" else 0 * norms - self.factor / 2

    def gradient(self, problem: Problem, side: int, sums: Tensor, products: Tensor) -> Tensor:
        """Carry a gradient G of the costs to a side's points, from its ``G @ 1`` and ``G @ other side``."""
        own, given = self.split(self.vectors)[side], problem[side]
        assert given is not None
        if self.metric == "sqeuclidean":
            products.addcmul_(sums[:, :, None], own, value=-1)
        elif self.metric == "cosine":
            lengths = (given * own).sum(2, keepdim=True)
            products -= (products * own).sum(2, keepdim=True) * own
            products = torch.where(lengths > 0, products / lengths, 0)
        return products.mul_(self.factor)
