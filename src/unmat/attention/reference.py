"""The indexer and sparse attention in plain PyTorch.

Products are written as elementwise sums, which autocast and TF32 leave alone. The steps that
``_cpu`` replaces are arguments.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ._codec import Codec
from ._state import COUNTS, LENGTH, REJECTED, Budget, Codebook, Logits, Selection, State

_TILE_ELEMENTS = 1 << 24


def assign(points: Tensor, centroids: Tensor) -> Tensor:
    codes = []
    for tile in points.split(max(1, _TILE_ELEMENTS // max(1, centroids.numel())), 2):
        distances = (tile[..., None, :] - centroids[:, :, None]).square().sum(-1)
        codes.append(distances.nan_to_num(math.inf, math.inf).argmin(-1).byte())
    return torch.cat(codes, 2)


def append(
    state: State, keys: Tensor, mask: Tensor | None, assign: Callable[[Tensor, Tensor], Tensor] = assign
) -> None:
    codec, tokens = Codec.of(state.centroids.shape, keys.shape[3]), keys.shape[2]
    counters = state.counters.tolist()
    if counters[LENGTH] + tokens > state.positions.shape[1]:
        state.counters[REJECTED] += tokens
        return
    packed = codec.pack(assign(codec.split(keys, state.phi), state.centroids))
    for row, count in enumerate(counters[COUNTS:]):
        real = torch.arange(tokens, device=keys.device) if mask is None else mask[row].nonzero()[:, 0]
        state.codes[row, :, count : count + len(real)] = packed[row][:, real]
        state.positions[row, count : count + len(real)] = counters[LENGTH] + real
        counters[COUNTS + row] += len(real)
    counters[LENGTH] += tokens
    state.counters.copy_(torch.tensor(counters, device="cpu"))


def score_codes(centroids: Tensor, packed: Tensor, query: Tensor, codec: Codec) -> Tensor:
    """Return one batch row's scores [H, n], for ``packed`` [Hkv, n, width] and ``query`` [H, D]."""
    parts = query.float().reshape(len(packed), -1, codec.subvectors, 1, codec.size)
    table = (parts * centroids[:, None, ..., : codec.size]).sum(-1)  # [Hkv, group, m, 2^bits]
    codes = codec.unpack(packed)[:, None].expand(-1, table.shape[1], -1, -1)
    total = table.new_zeros(codes.shape[:3])
    for subvector in range(codec.subvectors):  # in one order, so that equal codes get equal scores
        total += table[:, :, subvector].gather(2, codes[..., subvector].long())
    return total.flatten(0, 1)


def best_of(scores: Tensor, count: int) -> Tensor:
    """Return, ascending, where each row's ``count`` best are. NaN is last, and ties go to the lower index."""
    ranked = scores.double().nan_to_num(nan=-math.inf)  # which puts −inf at the least finite number
    return ranked.argsort(dim=1, descending=True, stable=True)[:, :count].sort().values


ScoreCodes = Callable[[Tensor, Tensor, Tensor, Codec], Tensor]


def scores(state: State, query: Tensor, length: int, score_codes: ScoreCodes = score_codes) -> Tensor:
    codec = Codec.of(state.centroids.shape, query.shape[2])
    result = query.new_full((*query.shape[:2], length), -math.inf, dtype=torch.float32)
    for row, count in enumerate(state.counters[COUNTS:].tolist()):
        real = score_codes(state.centroids[row], state.codes[row, :, :count], query[row], codec)
        result[row, :, state.positions[row, :count].long()] = real
    return result


def _gathered(vectors: Tensor, tokens: Tensor) -> Tensor:
    """Return float32 [H, S, D] of ``vectors`` [Hkv, N, D] at ``tokens`` [H, S], with zeros out of range."""
    kv_heads, length, dimensions = vectors.shape
    if not length:
        return vectors.new_zeros(*tokens.shape, dimensions, dtype=torch.float32)
    heads = torch.arange(len(tokens), device=tokens.device)[:, None] // (len(tokens) // kv_heads)
    inside = tokens.clamp(0, length - 1)
    return vectors[heads, inside].float().masked_fill_((inside != tokens)[..., None], 0)


def select(
    state: State,
    query: Tensor,
    budget: Budget,
    true_keys: Tensor | None,
    score_codes: ScoreCodes = score_codes,
    best_of: Callable[[Tensor, int], Tensor] = best_of,
) -> Selection:
    codec, (batch, heads, _) = Codec.of(state.centroids.shape, query.shape[2]), query.shape
    if budget.share_heads:
        query = query.unflatten(1, (state.codes.shape[1], -1)).mean(2, dtype=torch.float32)
    indices = state.counters.new_full((batch, query.shape[1], budget.sink + budget.top_k + budget.window), -1)
    for row, count in enumerate(state.counters[COUNTS:].tolist()):
        (head, begin, end), positions = budget.contest(count), state.positions[row, :count].long()
        wanted = min(budget.top_k, end - begin)
        coded = score_codes(state.centroids[row], state.codes[row, :, begin:end], query[row], codec)
        candidates = wanted if true_keys is None else min(2 * wanted, end - begin)
        best = positions[begin + best_of(coded, candidates)]
        if true_keys is not None:
            exact = (_gathered(true_keys[row], best) * query[row, :, None].float()).sum(-1)
            best = best.gather(1, best_of(exact, wanted))
        indices[row, :, :head] = positions[:head]
        indices[row, :, head : head + wanted] = best
        indices[row, :, head + wanted : head + wanted + count - end] = positions[end:]
    indices = indices.repeat_interleave(heads // query.shape[1], 1)
    return Selection(indices, (indices >= 0).sum(2))


def factors(selection: Selection, weights: Tensor | None, length: int) -> Tensor:
    """Return the weight [B, H, S] at each place of the lists: 0 if it is unused, and NaN past ``length``."""
    tokens, lengths = selection
    listed = (torch.arange(tokens.shape[2], device=tokens.device) < lengths[..., None]) & (tokens >= 0)
    if weights is None or not length:
        found = listed.float()
    else:
        found = torch.where(listed, weights.gather(2, tokens.clamp(0, length - 1)).float(), 0)
    return found.masked_fill_(listed & (tokens >= length), math.nan)


def weighted_mean(query: Tensor, keys: Tensor, values: Tensor, weight: Tensor, logits: Logits) -> Tensor:
    """Return attention [H, D] over each head's own float32 ``keys`` and ``values`` [H, S, D]."""
    scores = (keys * query[:, None].float()).sum(-1) * logits.scale
    if logits.softcap is not None:
        scores = logits.softcap * (scores / logits.softcap).tanh()
    scores = scores.masked_fill(weight == 0, -math.inf)
    peak = scores.amax(1, keepdim=True).clamp(min=-3.4e38)
    shares = weight * (scores - peak).exp()
    mass = shares.sum(1, keepdim=True)
    if logits.sinks is not None:
        mass = mass + (logits.sinks[:, None].float() - peak).exp()
    return (shares[..., None] * values).sum(1) / mass.masked_fill(mass == 0, 1)


def attend(
    query: Tensor, keys: Tensor, values: Tensor, selection: Selection, weights: Tensor | None, logits: Logits
) -> Tensor:
    output, all_weights = query.new_empty(query.shape), factors(selection, weights, keys.shape[2])
    for row, (tokens, weight) in enumerate(zip(selection.indices, all_weights, strict=True)):
        tokens = tokens.masked_fill(weight == 0, -1)
        listed = _gathered(keys[row], tokens), _gathered(values[row], tokens)
        output[row] = weighted_mean(query[row], *listed, weight, logits)
    return output


def step(
    query: Tensor, key: Tensor, weight: torch.dtype, budget: Budget, codebook: Codebook,
    assign: Callable[[Tensor, Tensor], Tensor] = assign, select: Callable[..., Selection] = select,
) -> tuple[Selection, Tensor, Tensor]:  # fmt: skip
    """Make an index of a caller's codes, and select from it."""
    codec, centroids, book, phi = codebook
    tokens, new_keys = key.shape[2], key[:, :, budget.first + book.shape[1] :]
    state = State.empty(centroids.float(), None, codec, tokens)
    if new_keys.shape[2]:
        points = codec.split(new_keys, None if phi is None else phi.view(centroids.shape[:3]))
        book = torch.cat([book, assign(points, state.centroids).transpose(1, 2)], 1)
    state.codes[:, :, budget.first : tokens] = codec.pack(book.byte().transpose(1, 2) & (1 << codec.bits) - 1)
    state.positions[:] = torch.arange(tokens, device=key.device)
    state.counters[LENGTH] = state.counters[COUNTS:] = tokens
    selection = select(state, query[:, :, 0], budget, None)
    chosen = book.new_zeros(*query.shape[:2], tokens, dtype=torch.bool).scatter_(2, selection.indices, True)
    return selection, chosen.to(weight), book
