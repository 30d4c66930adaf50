"""The indexer as sparse-attention-hub calls it, with the state in the caller's hands."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_dense, check_same_device, checked_count, checked_seed
from .._runtime.backend import Backend, check_backend
from . import _cuda, _cuda_codebook, _ops, _training
from ._arguments import check_heads, checked_codec, checked_floats, checked_keys, checked_tokens
from ._codec import Codec
from ._cuda_tasks import Scoring
from ._state import COUNTS, LENGTH, MAX_TOKENS, Budget, Selection, State

Step = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]

_NAMES = ("pq_group_factor", "pq_bits")
_KNOWN_CALLS: dict[Hashable, tuple[Scoring, Budget]] = {}
_MOST_KNOWN_CALLS = 64


def _signature(
    query: Tensor, key: Tensor, centroids: Tensor, book: Tensor, phi: Tensor | None, *options: Hashable
) -> Hashable:
    """Return all that the checks look at but the numbers of tokens, or None if that cannot be told."""
    try:
        (batch, kv_heads, _, dimensions), (book_batch, _, book_heads, subvectors) = key.shape, book.shape
        parts: list[Hashable] = [
            batch,
            kv_heads,
            dimensions,
            book_batch,
            book_heads,
            subvectors,
            query.shape,
            centroids.shape,
        ]
        for tensor in (query, key, centroids, book) if phi is None else (query, key, centroids, book, phi):
            parts += tensor.dtype, tensor.device, tensor.layout, tensor.requires_grad, tensor.is_neg()
        parts += centroids.is_contiguous(), book.is_contiguous(), phi is None or (phi.shape, phi.stride())
        signature = *parts, *options
        hash(signature)
    except (AttributeError, ValueError, TypeError, RuntimeError):
        return None
    return signature


def _checked(
    query: Tensor,
    key: Tensor,
    weight: torch.dtype,
    sink: int,
    window: int,
    heavy: int,
    offset: int,
) -> tuple[Tensor, Tensor, Budget]:
    key = checked_keys("key", key)
    batch, kv_heads, _, dimensions = key.shape
    query = checked_floats("query", query, "[B, H, 1, D]", (batch, None, 1, dimensions))
    check_heads(query, kv_heads, "key", key.device)
    if not isinstance(weight, torch.dtype) or weight.is_complex:
        raise TypeError(f"weight_list_dtype must be a real torch.dtype; got {weight!r}.")
    sizes = (
        checked_tokens("heavy_size", heavy),
        checked_tokens("sink_size", sink),
        checked_tokens("window_size", window),
    )
    return query, key, Budget(*sizes, False, min(checked_tokens("init_offset", offset), key.shape[2]))


def _checked_state(
    key: Tensor, codec: Codec, offset: int, centroids: Tensor, book: Tensor, phi: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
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
        return centroids.contiguous(), book.contiguous(), None
    check_dense("pq_ip2l2_phi", phi)
    assert phi is not None
    check_same_device("pq_ip2l2_phi", phi, "key", device)
    if phi.numel() != math.prod(problems):
        raise ValueError(
            f"pq_ip2l2_phi must have B × Hkv × m = {math.prod(problems)} numbers; got {phi.numel()}."
        )
    return (
        centroids.contiguous(),
        book.contiguous(),
        (phi.detach() if phi.requires_grad else phi).float().contiguous(),
    )


def _step_by_parts(
    implementation: ModuleType,
    query: Tensor,
    key: Tensor,
    budget: Budget,
    codec: Codec,
    centroids: Tensor,
    book: Tensor,
    phi: Tensor | None,
) -> tuple[Selection, Tensor]:
    tokens, new_keys = key.shape[2], key[:, :, budget.first + book.shape[1] :]
    state = State.empty(centroids.float(), None, codec, tokens)
    if new_keys.shape[2]:
        codes = implementation.assign(
            codec.split(new_keys, None if phi is None else phi.view(centroids.shape[:3])), state.centroids
        )
        book = torch.cat([book, codes.transpose(1, 2)], 1)
    state.codes[:, :, budget.first : tokens] = codec.pack(book.byte().transpose(1, 2) & (1 << codec.bits) - 1)
    state.positions[:] = torch.arange(tokens, device=key.device)
    state.counters[LENGTH] = state.counters[COUNTS:] = tokens
    return implementation.select(state, query[:, :, 0], budget, None), book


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
    if pq_codebook is None:
        subvectors = checked_codec(
            checked_keys("key", key).shape[3], pq_group_factor, pq_bits, metric, _NAMES
        )[0]
        pq_codebook = key.new_empty(len(key), 0, key.shape[1], subvectors, dtype=torch.int64)
    sizes, state = (sink_size, window_size, heavy_size), (pq_centroids, pq_codebook, pq_ip2l2_phi)
    # Checking takes as long as the kernels do, so a call like an earlier one is checked only for its length.
    signature = _signature(
        query, key, *state, weight_list_dtype, sizes, pq_group_factor, pq_bits, init_offset, metric
    )
    known = _KNOWN_CALLS.get(signature)
    if known is None or not max(pq_codebook.shape[1] + known[1].first, 1) <= key.shape[2] <= MAX_TOKENS:
        given = query, key, *state
        query, key, budget = _checked(query, key, weight_list_dtype, *sizes, init_offset)
        codec = checked_codec(key.shape[3], pq_group_factor, pq_bits, metric, _NAMES)
        state = _checked_state(key, codec, budget.first, *state)
        known = Scoring(codec, state[0].dtype, query.dtype, query.shape[1] // key.shape[1]), budget
        if signature and budget.first == init_offset and all(map(operator.is_, given, (query, key, *state))):
            if len(_KNOWN_CALLS) >= _MOST_KNOWN_CALLS:
                _KNOWN_CALLS.clear()
            _KNOWN_CALLS[signature] = known
    (scoring, budget), tokens = known, key.shape[2]
    head, begin, end = budget.contest(tokens)
    budget = Budget(min(budget.top_k, end - begin), head, tokens - end, False, budget.first)
    check_backend(backend)
    implementation = _ops.implementation_for(backend, key)
    if implementation is _cuda:
        selection, weights, book = _cuda_codebook.step(query, key, weight_list_dtype, budget, scoring, *state)
    else:
        selection, book = _step_by_parts(implementation, query, key, budget, scoring.codec, *state)
        chosen = book.new_zeros(*query.shape[:2], tokens, dtype=torch.bool).scatter_(
            2, selection.indices, True
        )
        weights = chosen.to(weight_list_dtype)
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
    assign = _ops.implementation_for(backend, key).assign
    centroids, phi = _training.train(examples, None, codec, iterations, checked_seed(seed), assign)
    options = pq_group_factor, pq_bits, kmeans_iter, init_offset, metric
    state = centroids, None, None if phi is None else phi.flatten()
    arguments = (query, key, weight_list_dtype, *sizes, *options, *state)
    return indexer_next(*arguments, backend=backend)
