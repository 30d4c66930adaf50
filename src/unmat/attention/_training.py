"""Seeded k-means for every batch row, KV head and subvector at once. It makes no sync."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.rng import uniforms
from .._runtime import slices
from ._codec import Codec

Assign = Callable[[Tensor, Tensor], Tensor]

ITERATIONS = 20
_POINTS_PER_CENTROID, _LEAST_POINTS, _MOST_POINTS = 256, 4096, 16384
_TILE_ELEMENTS = 1 << 24
_FIXED_POINT_BITS = 46  # Sums are of integers, which any order adds alike, and 2^14 of them fit int64.


def _greatest_norms(keys: Tensor, mask: Tensor | None, codec: Codec) -> Tensor:
    """Return φ [B, Hkv, m] over the real, finite subvectors."""
    phi = keys.new_zeros(*keys.shape[:2], codec.subvectors, dtype=torch.float32)
    step = max(1, _TILE_ELEMENTS // max(1, keys[:, :, 0].numel()))
    for first in range(0, keys.shape[2], step):
        norms = codec.split(keys[:, :, first : first + step], None).square().sum(-1).nan_to_num(0, 0)
        if mask is not None:
            norms = norms * mask[:, None, first : first + step, None]
        phi = phi.maximum(norms.amax(2))
    return phi


def _sample(keys: Tensor, mask: Tensor | None, size: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return up to ``size`` of each row's real keys, spread evenly over them, and how many [B, 1]."""
    batch, _, tokens, _ = keys.shape
    places = torch.arange(size, device=keys.device)
    counts = places.new_full((batch, 1), tokens) if mask is None else mask.sum(1, keepdim=True)
    ranks = torch.where(counts > size, ((places + uniforms(seed, places)) * counts / size).long(), places)
    chosen = ranks if mask is None else torch.searchsorted(mask.cumsum(1), ranks + 1)
    rows = torch.arange(batch, device=keys.device)[:, None]
    return keys[rows, :, chosen.clamp(max=tokens - 1)].transpose(1, 2), counts.clamp(max=size)


def _take(points: Tensor, places: Tensor) -> Tensor:
    """Return ``points`` [B, Hkv, n, m, d] at ``places``, which broadcast to [B, Hkv, k, m]."""
    return points.take_along_dim(places[..., None], 2)


def _reseeded(means: Tensor, empty: Tensor, points: Tensor, merit: Tensor) -> Tensor:
    """Move the empty clusters to the points of greatest ``merit``, while it is positive."""
    merit, places = merit.topk(min(means.shape[2], points.shape[2]), 2)
    turn = empty.cumsum(2).sub_(1).clamp_(0, places.shape[2] - 1)
    moves = empty & (merit.gather(2, turn) > 0)
    return torch.where(moves[..., None], _take(points, places.gather(2, turn)), means)


def _cluster(
    points: Tensor, counts: Tensor, count: int, iterations: int, seed: int, assign: Assign
) -> Tensor:
    """Return centroids [B, Hkv, m, count, d] of each row's first ``counts`` points [B, Hkv, n, m, d]."""
    size, device = points.shape[2], points.device
    places = torch.arange(size, device=device)
    used = (places < counts)[:, None, :, None] & points.isfinite().all(-1)
    points = torch.where(used[..., None], points, 0).contiguous()
    unit = points.abs().amax((2, 4), keepdim=True).double().clamp(min=1e-45) * 2.0**-_FIXED_POINT_BITS
    terms = torch.cat([(points / unit).round().long(), used[..., None]], -1)

    # Evenly spaced starts include every point, if there are no more points than centroids.
    spacing = (torch.arange(count, device=device) + uniforms(seed, places[:1] - 1)) / count
    means = _take(points, (spacing * counts).long()[:, None, :, None])
    for step in range(iterations):
        codes = assign(points, means.transpose(2, 3).contiguous()).long()
        sums = terms.new_zeros(*means.shape[:4], terms.shape[4])
        sums.scatter_add_(2, codes[..., None].expand_as(terms), terms)
        members = sums[..., -1:]
        means = torch.where(members > 0, (sums[..., :-1] * unit / members).float(), means)
        if step % 3 == 0 and step < iterations - 1:
            # Dividing by exponential noise draws points in proportion to their errors, as k-means++ does.
            noise = -uniforms(seed, places + (step + 1) * _MOST_POINTS).log().float()
            errors = (points - _take(means, codes)).square().sum(-1) * used
            means = _reseeded(means, members[..., 0] == 0, points, errors / noise[:, None])
    return means.transpose(2, 3)


def train(
    keys: Tensor, mask: Tensor | None, codec: Codec, iterations: int, seed: int, assign: Assign
) -> tuple[Tensor, Tensor | None]:
    """Return the centroids and φ of ``keys`` [B, Hkv, N, D]. Padding and non-finite parts are left out."""
    (batch, kv_heads, tokens, dimensions), count = keys.shape, 1 << codec.bits
    size = min(tokens, max(_LEAST_POINTS, min(_POINTS_PER_CENTROID * count, _MOST_POINTS)))
    phi = _greatest_norms(keys, mask, codec) if codec.augmented else None
    step, parts = max(1, _TILE_ELEMENTS // (kv_heads * size * dimensions)), []
    for rows in slices(max(1, batch), step):
        sample, counts = _sample(keys[rows], None if mask is None else mask[rows], size, seed)
        points = codec.split(sample, None if phi is None else phi[rows])
        parts.append(_cluster(points, counts, count, iterations, seed, assign))
    return torch.cat(parts).contiguous(), phi
