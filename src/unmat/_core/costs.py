"""Costs between two sets of vectors, a tile at a time, in float64."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ._backend import backend_for
from .checks import check_matrices, check_same_device

Metric = Literal["dot", "sqeuclidean", "cosine", "euclidean"]
METRICS = get_args(Metric)
POWERS = {"dot": 0, "euclidean": 1, "sqeuclidean": 2, "cosine": 2}  # as in PointCosts

TILE_ELEMENTS = 1 << 24  # 128 MiB

# |x|² + |y|² - 2 x·y has then lost 20 of its 53 bits, so the distance is summed directly instead.
_CANCELLATION = 2.0**-20


def checked_points(
    q: Tensor, k: Tensor, metric: str, names: Sequence[str] = "qk", metrics: Sequence[str] = METRICS
) -> tuple[Tensor, Tensor]:
    """Return ``q`` [..., N, D] and ``k`` [..., M, D], expanded to the same batch shape."""
    check_matrices(names[0], q, "[..., N, D]", " Give single numbers a last dimension of 1.")
    check_matrices(names[1], k, "[..., M, D]", " Give single numbers a last dimension of 1.")
    check_same_device(names[1], k, names[0], q.device)
    if metric not in metrics:
        others = ", ".join(map(repr, metrics[:-1]))
        raise ValueError(f"metric must be {others} or {metrics[-1]!r}; got {metric!r}.")
    pairs = zip(reversed(q.shape[:-2]), reversed(k.shape[:-2]), strict=False)
    if q.shape[-1] != k.shape[-1] or any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(
            f"{names[0]} [..., N, D] and {names[1]} [..., M, D] must agree in D and in their batch "
            f"dimensions; got shapes {tuple(q.shape)} and {tuple(k.shape)}."
        )
    if q.shape[:-2] == k.shape[:-2]:
        return q, k
    batch = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2])
    return q.expand(*batch, *q.shape[-2:]), k.expand(*batch, *k.shape[-2:])


def unit_vectors(x: Tensor) -> Tensor:
    """Scale each vector to length 1. A zero vector stays zero."""
    if x.shape[-1] == 0:
        return x
    # Dividing by the largest entry first keeps the squares of huge or tiny vectors in range.
    largest = x.detach().abs().amax(-1, keepdim=True)
    x = x / torch.where(largest == 0, 1, largest)
    return x / torch.where(largest == 0, 1, torch.linalg.vector_norm(x, dim=-1, keepdim=True))


def paired_costs(q: Tensor, k: Tensor, metric: str) -> Tensor:
    """Return the cost of each vector of ``q`` with the same one of ``k``: the metrics' definition."""
    q, k = q.double(), k.double()
    if metric == "dot":
        return (q * k).sum(-1)
    if metric == "cosine":
        return 1 - (unit_vectors(q) * unit_vectors(k)).sum(-1)
    squares = (q - k).square().sum(-1)
    if metric == "sqeuclidean":
        return squares
    return squares.masked_fill(squares == 0, 1).sqrt().masked_fill(squares == 0, 0)  # with a slope of 0 at 0


def _on_sphere(x: Tensor, spare_axis: int) -> Tensor:
    # On a sphere of radius 1/√2, the squared distance is 1 - cos. A zero vector goes along an axis
    # of its own set, at a right angle to the whole of the other.
    unit = unit_vectors(x)
    spare = x.new_zeros(*x.shape[:-1], 2)
    spare[..., spare_axis] = (unit == 0).all(-1)
    return torch.cat([unit, spare], -1).mul_(math.sqrt(0.5))


def exact_centre(points: Tensor, mask: Tensor | None) -> Tensor:
    """Return a point [B, 1, D] that can be subtracted from all the unmasked ones without rounding.

    The difference of two numbers within a factor of two is exact (Sterbenz's lemma). A coordinate that
    ranges wider is left where it is: about the mean, one far point would round the near ones away.
    """
    if mask is None:
        low, high = points.aminmax(dim=1, keepdim=True)
    else:
        low = points.where(mask[..., None], math.inf).amin(1, keepdim=True)
        high = points.where(mask[..., None], -math.inf).amax(1, keepdim=True)
    ratio = high / low
    return torch.where(ratio.clamp(0.5, 2) == ratio, low, 0)


def _spanning(sides: Sequence[Tensor], masks: Sequence[Tensor | None]) -> tuple[Tensor, Tensor | None]:
    """Join two sets of points and their masks. With no mask, their extremes stand for them."""
    if all(mask is None for mask in masks):
        return torch.cat([end for side in sides for end in side.aminmax(dim=1, keepdim=True)], 1), None
    whole = [
        x.new_ones(x.shape[:2], dtype=torch.bool) if m is None else m
        for x, m in zip(sides, masks, strict=True)
    ]
    return torch.cat(list(sides), 1), torch.cat(whole, 1)


def squared_distances(parts: Sequence[Tensor], share: float, backend: str | None) -> Tensor:
    """Take ``x``, ``y`` and their squared norms to the backend's function of this name."""
    x, y, x_norms, y_norms = (part.contiguous() for part in parts)
    if not (x_norms.numel() and y_norms.numel()):
        return torch.bmm(x, y.mT)
    return backend_for(backend, x.device).squared_distances(x, y, x_norms, y_norms, share)


class PointCosts(NamedTuple):
    """A batch of cost matrices, held as the float64 points that give them.

    A point with a NaN or infinite coordinate gives NaN costs.
    """

    x: Tensor  # [B, N, D]
    y: Tensor  # [B, M, D]
    x_norms: Tensor  # [B, N], squared
    y_norms: Tensor
    power: int  # of the distance |x - y|; or 0, for x · y

    @classmethod
    def from_vectors(
        cls, q: Tensor, k: Tensor, metric: str, q_mask: Tensor | None = None, k_mask: Tensor | None = None
    ) -> "PointCosts":
        """Take ``q`` [B, N, D] and ``k`` [B, M, D]. Masked vectors affect only their own costs."""
        x, y = (side.to(torch.float64, memory_format=torch.contiguous_format, copy=True) for side in (q, k))
        if metric == "cosine":
            x = _on_sphere(x, 0)
            y = _on_sphere(y, 1)
        if metric != "dot":
            centre = exact_centre(*_spanning((x, y), (q_mask, k_mask)))
            x, y = x.sub_(centre), y.sub_(centre)
        x, y = (side.nan_to_num_(math.nan, math.nan, math.nan) for side in (x, y))
        return cls(x, y, x.square().sum(-1), y.square().sum(-1), POWERS[metric])

    def turned(self) -> "PointCosts":
        """Return the transposed matrices."""
        return PointCosts(self.y, self.x, self.y_norms, self.x_norms, self.power)

    def rows_per_tile(self, most_costs: int) -> int:
        """Return how many rows to take at a time, so that memory grows only with N + M."""
        n, m = self.x.shape[1], self.y.shape[1]
        return max(1, min(most_costs, 256 * (n + m)) // m)

    def tile(self, rows: Tensor | None = None) -> Tensor:
        """Return the costs [B, R, M] of the given rows, or of all of them."""
        x, x_norms = (self.x, self.x_norms) if rows is None else (self.x[:, rows], self.x_norms[:, rows])
        if not self.power:
            return torch.bmm(x, self.y.mT)
        squares = squared_distances((x, self.y, x_norms, self.y_norms), _CANCELLATION, "kernel")
        return squares.sqrt_() if self.power == 1 else squares


def whole_costs(q: Tensor, k: Tensor, metric: str, *masks: Tensor | None) -> Tensor:
    """Return the costs [B, N, M] of ``q`` [B, N, D] and ``k`` [B, M, D], given the masks of both."""
    return PointCosts.from_vectors(q, k, metric, *masks).tile()
