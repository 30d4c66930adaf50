"""What an index must give, in float64 and Python's sort, from the plain tensors of its file."""

import math
import tempfile
from pathlib import Path

import safetensors.torch
import torch


def stored(index):
    with tempfile.TemporaryDirectory() as folder:
        index.save(Path(folder) / "index")
        return safetensors.torch.load((Path(folder) / "index").read_bytes())


def decoded(centroids, codes, dimensions):
    """Return the keys [B, Hkv, N, D] of ``codes`` [B, Hkv, N, m]."""
    parts = centroids.double().cpu().transpose(2, 3).take_along_dim(codes.long().cpu()[..., None], 2)
    return parts[..., : dimensions // codes.shape[3]].flatten(3)


def reconstruction(index, dimensions):
    tensors = stored(index)
    return decoded(tensors["centroids"], tensors["codes"], dimensions)


def assert_nearest(centroids, codes, phi, keys, mask=None):
    points = keys.double().cpu().unflatten(3, (codes.shape[3], -1))
    if phi is not None:
        extra = phi.cpu().view(len(keys), -1, 1, codes.shape[3]) - points.square().sum(4)
        points = torch.cat([points, extra.clamp(min=0).sqrt()[..., None]], 4)
    distances = (points[..., None, :] - centroids.double().cpu()[:, :, None]).square().sum(5)
    excess = distances.take_along_dim(codes.long().cpu()[..., None], 4)[..., 0] - distances.amin(4)
    excess = excess if mask is None else excess.transpose(1, 2)[mask.cpu()]
    # The root magnifies the rounding of a norm that is near φ.
    assert (excess <= (1e-4 if phi is None else 2e-2)).all()


def assert_codes(index, keys):
    tensors = stored(index)
    assert_nearest(tensors["centroids"], tensors["codes"], tensors.get("phi"), keys, tensors["mask"])


def dots(query, keys):
    """Return [B, H, N]."""
    keys = keys.double().cpu().repeat_interleave(query.shape[1] // keys.shape[1], 1)
    return (keys @ query.double().cpu()[..., None])[..., 0]


def best(scores, among, count):
    return sorted(
        sorted(among, key=lambda at: (1, 0) if math.isnan(scores[at]) else (0, -scores[at]))[:count]
    )


def expected_lists(scores, mask, top_k, sink, window, exact=None, first=0):
    lists = []
    for row, heads in enumerate(scores.tolist()):
        real = list(range(scores.shape[2])) if mask is None else mask[row].nonzero()[:, 0].tolist()
        start, rest = real[:sink], real[sink:]
        end = rest[max(0, len(rest) - window) :]
        between = [at for at in rest[: len(rest) - len(end)] if at >= first]
        lists.append([])
        for head, own in enumerate(heads):
            picks = best(own, between, top_k if exact is None else 2 * top_k)
            picks = picks if exact is None else best(exact[row, head].tolist(), picks, top_k)
            lists[-1].append(start + picks + end)
    return lists


def assert_lists(selection, lists, size):
    assert selection.indices.dtype == selection.lengths.dtype == torch.int64
    assert selection.lengths.tolist() == [[len(own) for own in row] for row in lists]
    assert selection.indices.tolist() == [[own + [-1] * (size - len(own)) for own in row] for row in lists]


def assert_selects(index, query, top_k, sink=4, window=64, mask=None):
    lists = expected_lists(index.scores(query), mask, top_k, sink, window)
    assert_lists(index.select(query, top_k=top_k, sink=sink, window=window), lists, sink + top_k + window)


def attention(query, keys, values, selection, weights=None, scale=None):
    """Dense attention under a mask."""
    indices, lengths = (part.cpu().long() for part in selection)
    listed = (torch.arange(indices.shape[2]) < lengths[..., None]) & (indices >= 0)
    chosen = (
        torch.zeros(*query.shape[:2], keys.shape[2])
        .scatter_add_(2, indices * listed, listed.float())
        .double()
    )
    chosen = chosen if weights is None else chosen * weights.cpu()
    logits = dots(query, keys) * (query.shape[2] ** -0.5 if scale is None else scale) + chosen.log()
    values = values.double().cpu().repeat_interleave(query.shape[1] // keys.shape[1], 1)
    return (logits.softmax(2).nan_to_num()[:, :, None] @ values)[:, :, 0]


def softmax_attention(query, keys, values, listed, scale, softcap=None, sinks=None):
    """Return float64 [B, H, D] over the tokens that ``listed`` [B, H, N] marks."""
    group = query.shape[1] // keys.shape[1]
    keys, values = (part.cpu().double().repeat_interleave(group, 1) for part in (keys, values))
    logits = torch.einsum("bhd,bhnd->bhn", query.cpu().double(), keys) * scale
    logits = (logits if softcap is None else softcap * (logits / softcap).tanh()).masked_fill(
        ~listed, -torch.inf
    )
    if sinks is not None:
        logits = torch.cat([logits, sinks.cpu().double()[:, None].expand(len(query), -1, 1)], 2)
    return torch.einsum("bhn,bhnd->bhd", logits.softmax(2)[..., : keys.shape[2]], values)
