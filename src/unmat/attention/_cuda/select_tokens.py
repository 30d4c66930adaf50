"""Lists each head's best tokens. Launch shapes depend on capacities, never on lengths."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime import Constants, Fields, Kernel, allocator, gpu, kernel_variants, per_shape
from .._codec import Codec
from .._state import Budget, Selection, State
from . import survey_keys, table
from .table import Scoring
from .vectors import Vectors

THREADS = 1024
MOST_BYTES_ALONE = 160_000  # A block scores this many bytes of codes in about the time of another launch.
_PICKER_BYTES = Constants("attention/_cuda/select_tokens.cu").PICKER_BYTES
_TRUE_KEYS = ("vectors", "batch_stride", "head_stride", "token_stride", "column_stride", "true_tokens")

# Takes a contiguous query, the fields of the index, and any that only the selection has.
Selector = Callable[[Tensor, Fields, Fields], Selection]


def _samples(scorings: list[Scoring]) -> list[tuple[Any, ...]]:
    reranks = [(one, true) for one in scorings for true in (None, Vectors.sample(one.codec, one.query))]
    return [(one, 1024, true_keys, one.group == 7, one.group == 7) for one, true_keys in reranks]


@kernel_variants(_samples(table.USUAL), _samples(table.RARE))
def kernel(
    scoring: Scoring, threads: int, true_keys: Vectors | None, table_spills: bool, lists_spill: bool
) -> Kernel:
    vectors = (true_keys or Vectors(torch.float32, 1, 1)).defines()
    options = dict(TABLE_SPILLS=table_spills, LISTS_SPILL=lists_spill, RERANKS=true_keys is not None)
    return scoring.kernel(__file__, "select_tokens", THREADS=threads, **options, **vectors)


@per_shape
def selector(
    scoring: Scoring, true_keys: Vectors | None, batch: int, kv_heads: int, copies: int,
    capacity: int, budget: Budget, device: torch.device,
) -> Selector:  # fmt: skip
    """Bind a selection, each list of which goes to ``copies`` heads."""
    room, lists = gpu.limits(device).shared_bytes, batch * kv_heads * scoring.group
    top_k, size = budget.top_k, budget.sink + budget.top_k + budget.window
    candidates = min(top_k if true_keys is None else 2 * top_k, capacity)
    # A block handles N / 2^shift maxima and k 2^shift keys, and a key costs more.
    shift = max(3, min(8, int(math.log2(max(capacity, 1) / max(candidates, 1)) / 2)))
    slack, stretches = 32 + candidates // 16, ((capacity >> shift) + 4) & -4
    listed = min(candidates + slack, stretches)
    list_size = (max(listed, candidates) + 3) & -4
    list_bytes, table_bytes = 4 * (2 * list_size + max(stretches, listed << shift)), scoring.table_bytes(1)
    table_spills = _PICKER_BYTES + table_bytes > room
    shared_bytes = _PICKER_BYTES + table_bytes * (not table_spills)
    lists_spill = shared_bytes + list_bytes > room
    spill_bytes = table_bytes * table_spills + list_bytes * lists_spill

    # The scratch has the survey's maxima first, and then what spills from shared memory.
    first, maxima_bytes, survey_spills = None, 0, 0
    common = dict(kv_heads=kv_heads, shift=shift, maxima_stride=stretches)
    common.update(sink=budget.sink, window=budget.window, first=budget.first)
    if top_k and listed < stretches and capacity * scoring.codec.width > MOST_BYTES_ALONE:
        first, survey_spills = survey_keys.bind(scoring, batch * kv_heads, capacity, device, **common)
        maxima_bytes = 4 * lists * stretches
    scratch_words = (maxima_bytes + max(lists * spill_bytes, survey_spills) + 7) // 8
    launch = kernel(scoring, THREADS, true_keys, table_spills, lists_spill).bind(
        device, lists, THREADS, shared_bytes + list_bytes * (not lists_spill), **common, copies=copies,
        top_k=top_k, candidates=candidates, slack=slack, list_size=list_size, spill_bytes=spill_bytes,
        **dict.fromkeys((*_TRUE_KEYS, "marks", "mark_bytes", "mark", "maxima", "spill"), 0), budget_size=size,
    )  # fmt: skip
    new_scratch = allocator([scratch_words], torch.int64, device)
    new_indices = allocator((batch, lists // batch * copies, size), torch.int64, device)
    new_lengths = allocator((batch, lists // batch * copies), torch.int64, device)

    def select(query: Tensor, index: Fields, own: Fields) -> Selection:
        index["query"] = query.data_ptr()
        if scratch_words:
            scratch = new_scratch()
            own.update(maxima=scratch.data_ptr() if first else 0, spill=scratch.data_ptr() + maxima_bytes)
            if first:
                first.queue(index | {"maxima": own["maxima"], "tables": own["spill"]})
        selection = indices, lengths = Selection(new_indices(), new_lengths())
        index["indices"], index["lengths"] = indices.data_ptr(), lengths.data_ptr()
        launch.queue(index | own if own else index)
        return selection

    return select


def rounded(capacity: int) -> int:
    """Return the capacity to bind for, which suits a caller whose grows with every token."""
    return capacity + -capacity % 512


@per_shape
def _index_selector(centroids: torch.Size, query: torch.Size, dtype: torch.dtype, *rest: Any) -> Selector:
    true_keys, copies, capacity, budget, device = rest
    scoring = Scoring(Codec.of(centroids, query[2]), torch.float32, dtype, query[1] // centroids[1])
    return selector(scoring, true_keys, query[0], centroids[1], copies, rounded(capacity), budget, device)


def select(state: State, query: Tensor, budget: Budget, true_keys: Tensor | None) -> Selection:
    shape, copies = state.centroids.shape, 1
    if budget.share_heads and (copies := query.shape[1] // shape[1]) > 1:
        query = query.unflatten(1, (-1, copies)).mean(2, dtype=torch.float32)
    index, own, vectors = table.index_fields(state), {}, None
    if true_keys is not None:
        values = true_keys.data_ptr(), *true_keys.stride(), true_keys.shape[2]
        own = dict(zip(_TRUE_KEYS, values, strict=True))
        vectors = Vectors.of(true_keys)
    chosen = _index_selector(
        shape, query.shape, query.dtype, vectors, copies, index["capacity"], budget, query.device
    )
    return chosen(query.contiguous(), index, own)
