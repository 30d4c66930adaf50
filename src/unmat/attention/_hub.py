"""The indexer as sparse-attention-hub calls it, with the state in the caller's hands."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_dense, check_same_device, checked_count, checked_seed
from .._runtime import Backend, check_backend
from . import _training
from ._arguments import check_heads, checked_codec, checked_floats, checked_keys, checked_tokens
from ._backend import backend_of
from ._codec import Codec
from ._state import Budget, Codebook

Step = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]

_NAMES = ("pq_group_factor", "pq_bits")
_COUNT_NAMES = ("sink_size", "window_size", "heavy_size", "init_offset")


def _checked(query: Tensor, key: Tensor, weight: torch.dtype, *counts: int) -> tuple[Tensor, Tensor, Budget]:
    key = checked_keys("key", key)
    batch, kv_heads, tokens, dimensions = key.shape
    query = checked_floats("query", query, "[B, H, 1, D]", (batch, None, 1, dimensions))
    check_heads(query, kv_heads, "key", key.device)
    if not isinstance(weight, torch.dtype) or weight.is_complex:
        raise TypeError(f"weight_list_dtype must be a real torch.dtype; got {weight!r}.")
    sink, window, heavy, offset = map(checked_tokens, _COUNT_NAMES, counts)
    return query, key, Budget(heavy, sink, window, False, min(offset, tokens))


def _checked_state(
    key: Tensor, codec: Codec, offset: int, centroids: Tensor, book: Tensor, phi: Tensor | None
) -> Codebook:
    (batch, kv_heads, tokens, _), device = key.shape, key.device
    problems = batch, kv_heads, codec.subvectors
    form = "[B, Hkv, m, 2^bits, D/m + 1]" if codec.augmented else "[B, Hkv, m, 2^bits, D/m]"
    centroids = checked_floats(
        "pq_centroids", centroids, form, (*problems, 1 << codec.bits, codec.size + codec.augmented)
    )
    check_same_device("pq_centroids", centroids, "key", device)
    check_dense("pq_codebook", book)
    if book.dtype is not torch.int64:
        raise TypeError(f"pq_codebook must be int64; got {book.dtype}.")
    check_same_device("pq_codebook", book, "key", device)
    shape = book.shape
    if len(shape) != 4 or (shape[0], shape[2], shape[3]) != problems or shape[1] > tokens - offset:
        raise ValueError(
            f"pq_codebook must be [B, n, Hkv, m] = [{batch}, at most {tokens - offset}, {kv_heads}, "
            f"{codec.subvectors}]; got shape {tuple(shape)}."
        )
    if not codec.augmented:
        return Codebook(codec, centroids.contiguous(), book.contiguous(), None)
    check_dense("pq_ip2l2_phi", phi)
    assert phi is not None
    check_same_device("pq_ip2l2_phi", phi, "key", device)
    if phi.numel() != math.prod(problems):
        raise ValueError(
            f"pq_ip2l2_phi must have B × Hkv × m = {math.prod(problems)} numbers; got {phi.numel()}."
        )
    return Codebook(codec, centroids.contiguous(), book.contiguous(), phi.detach().float().contiguous())


def indexer_next(
    query: Tensor,
    key: Tensor,
    weight_list_dtype: torch.dtype,
    sink_size: int,
    window_size: int,
    heavy_size: int,
    pq_group_factor: int,
    pq_bits: int,
    kmeans_iter: int,
    init_offset: int,
    metric: str,
    pq_centroids: Tensor,
    pq_codebook: Tensor | None,
    pq_ip2l2_phi: Tensor | None,
    *,
    backend: Backend | None = None,
) -> Step:
    """Code the new keys and select tokens, with sparse-attention-hub's contract.

    It makes no sync, but its sizes change with every token, so use ``PQIndex`` in a graph.

    Args:
        query: [B, H, 1, D].
        key: The whole cache, [B, Hkv, N, D].
        heavy_size: How many of the best tokens to list, from between the sink and the window.
        pq_group_factor: The number of subvectors, m.
        kmeans_iter: Used only by ``indexer_first``.
        init_offset: Keys before it have no code, and are listed only in the sink or the window.
        pq_centroids: [B, Hkv, m, 2^bits, D/m], or one wider if ``metric`` is ``"ip"``.
        pq_codebook: int64 [B, n, Hkv, m], the codes of n keys from ``init_offset`` on. Only the low
            ``pq_bits`` of each count. ``None`` stands for n = 0.
        pq_ip2l2_phi: B × Hkv × m greatest squared norms for ``"ip"``, or else ``None``.

    Returns:
        ``sparse_list`` [B, H, S], ascending; ``sparse_len`` [B, H], all S; ``weight_list`` [B, H, N],
        1 at the listed tokens; and the three parts of the state, with the codebook extended.
    """
    sizes = sink_size, window_size, heavy_size
    query, key, budget = _checked(query, key, weight_list_dtype, *sizes, init_offset)
    batch, kv_heads, tokens, dimensions = key.shape
    codec = checked_codec(dimensions, pq_group_factor, pq_bits, metric, _NAMES)
    if pq_codebook is None:
        pq_codebook = key.new_empty(batch, 0, kv_heads, codec.subvectors, dtype=torch.int64)
    state = _checked_state(key, codec, budget.first, pq_centroids, pq_codebook, pq_ip2l2_phi)
    head, begin, end = budget.contest(tokens)
    budget = Budget(min(budget.top_k, end - begin), head, tokens - end, False, budget.first)
    selection, weights, book = backend_of(backend, key).step(query, key, weight_list_dtype, budget, state)
    return *selection, weights, pq_centroids, book, pq_ip2l2_phi


def _query_may_be_left_out(indexer: Callable[..., Step]) -> Callable[..., Step]:
    """Python has no optional first argument, and the hub's own ``indexer_first`` starts at ``key``."""
    required = [
        name for name, one in inspect.signature(indexer).parameters.items() if one.default is one.empty
    ]

    @functools.wraps(indexer)
    def call(*arguments: Any, **options: Any) -> Step:
        if "query" not in options and len(arguments) + len(options.keys() & required) == len(required) - 1:
            arguments = None, *arguments
        return indexer(*arguments, **options)

    return call


@_query_may_be_left_out
def indexer_first(
    query: Tensor | None,
    key: Tensor,
    weight_list_dtype: torch.dtype,
    sink_size: int,
    window_size: int,
    heavy_size: int,
    pq_group_factor: int,
    pq_bits: int,
    kmeans_iter: int,
    init_offset: int,
    metric: str,
    *,
    seed: int = 0,
    backend: Backend | None = None,
) -> Step:
    """Train float32 centroids by ``kmeans_iter`` rounds of k-means, and go on as ``indexer_next``.

    They are trained on the keys from ``init_offset`` on or, if there are none yet, on all the keys.
    ``query`` may be ``None`` or left out. No token can then be ruled out, so each KV head lists them all.
    """
    sizes, lists_all = (sink_size, window_size, heavy_size), query is None
    query = checked_keys("key", key)[:, :, -1:] if query is None else query
    query, key, budget = _checked(query, key, weight_list_dtype, *sizes, init_offset)
    sizes = (key.shape[2], 0, 0) if lists_all else sizes
    check_backend(backend)
    codec = checked_codec(key.shape[3], pq_group_factor, pq_bits, metric, _NAMES)
    iterations = checked_count("kmeans_iter", kmeans_iter, "an integer from 0 to 10,000", 0, 10_000)
    examples = key[:, :, budget.first :] if budget.first < key.shape[2] else key
    assign = backend_of(backend, key).assign
    centroids, phi = _training.train(examples, None, codec, iterations, checked_seed(seed), assign)
    options = pq_group_factor, pq_bits, kmeans_iter, init_offset, metric
    state = centroids, None, None if phi is None else phi.flatten()
    arguments = (query, key, weight_list_dtype, *sizes, *options, *state)
    return indexer_next(*arguments, backend=backend)
