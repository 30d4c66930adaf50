"""Points in the form that every implicit path uses: a cost is two offsets and a multiple of a dot product."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.costs import exact_centre, unit_vectors
from ._problem import Problem, Settings

MAX_WHOLE_COSTS = 1 << 22  # 32 MiB in float64
DISTANCES = ("sqeuclidean", "euclidean")


def fits_whole(shape: tuple[int, int, int], depth: int) -> bool:
    """Whether the matrices of implicit problems are small, or no more than a few times their points."""
    batch, n, m = shape
    return batch * n * m <= MAX_WHOLE_COSTS or (MAX_WHOLE_COSTS > 0 and n * m <= 4 * (n + m) * max(depth, 16))


def product_factor(settings: Settings) -> float:
    """Return what a dot product is multiplied by in the cost that is minimised, or in its square."""
    factor = {"sqeuclidean": -2.0, "euclidean": -2.0, "cosine": -1.0, "dot": 1.0}[settings.metric]
    return -factor if settings.maximize else factor


class Points(NamedTuple):
    """``cost[i, j] = offset(x[i]) + offset(y[j]) + factor * x[i] · y[j]``, the cost that is minimised.

    For ``euclidean``, that is its square, with its sign. A point that takes no part is zero.
    One with a NaN or infinite coordinate has a NaN offset.
    """

    vectors: Tensor  # float64 [B, N + M, D]: x, then y
    n: int
    factor: float
    metric: str

    @classmethod
    def of(cls, problem: Problem, settings: Settings, about_mean: bool = False) -> "Points":
        """Centre the points for a distance, to keep products small, or scale them for ``cosine``.

        The centre rounds nothing, unless it is to be the mean: that suits float32 products of points
        which are known to lie close together.
        """
        q, k, metric = problem.first, problem.second, settings.metric
        assert k is not None
        vectors = q.new_empty(len(q), q.shape[1] + k.shape[1], q.shape[2], dtype=torch.float64)
        vectors[:, : q.shape[1]], vectors[:, q.shape[1] :] = q, k
        sides = problem.live()
        live = None if sides is None else torch.cat(sides, 1)[:, :, None]
        if metric in DISTANCES and vectors.shape[1] and not about_mean:
            vectors -= exact_centre(vectors, None if live is None else live[:, :, 0])
        vectors = vectors if live is None else vectors.where(live, 0)
        if metric == "cosine":
            vectors = unit_vectors(vectors)
        elif metric in DISTANCES and about_mean:
            count = vectors.shape[1] if live is None else live.sum(1, keepdim=True).clamp_(min=1)
            vectors -= vectors.sum(1, keepdim=True) / count
            vectors = vectors if live is None else vectors.mul_(live)
        return cls(vectors, q.shape[1], product_factor(settings), metric)

    def split(self, of_both: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows' and the columns' parts of [B, N + M, ...]."""
        return of_both[:, : self.n], of_both[:, self.n :]

    def norms(self) -> Tensor:
        """Return the squared lengths [B, N + M]."""
        lengths = torch.linalg.vector_norm(self.vectors, dim=2)
        return lengths.square_().nan_to_num_(math.nan, math.nan, math.nan)

    def offsets(self) -> Tensor:
        """Return the offsets [B, N + M]."""
        if self.metric in DISTANCES:
            return self.norms().mul_(-self.factor / 2)
        zeros = 0 * torch.linalg.vector_norm(self.vectors, dim=2)
        return zeros if self.metric == "dot" else zeros - self.factor / 2

    def gradient(self, problem: Problem, side: int, sums: Tensor, products: Tensor) -> Tensor:
        """Carry a gradient G of the costs to a side's points, from its ``G @ 1`` and ``G @ other side``."""
        own, given = self.split(self.vectors)[side], problem[side]
        assert given is not None
        if self.metric in DISTANCES:
            products.addcmul_(sums[:, :, None], own, value=-1)
        elif self.metric == "cosine":
            lengths = (given * own).sum(2, keepdim=True)
            products -= (products * own).sum(2, keepdim=True) * own
            products = torch.where(lengths > 0, products / lengths, 0)
        return products.mul_(self.factor)
