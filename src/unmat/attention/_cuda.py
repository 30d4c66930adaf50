"""Launches the family's kernels. ``reference.py`` has the same functions."""

import math

import torch
from torch import Tensor

from .._runtime import launch
from .._runtime.memory import address
from . import _cuda_plans as plans
from . import _cuda_tasks as tasks
from ._codec import Codec
from ._state import Budget, Selection, State

_CODING_THREADS = 128
_PLAN_TOKENS = 512  # Capacities are rounded up to this, for a caller whose grows with every token.
_NO_TRUE_KEYS = (0,) * 6
_NO_MARKS = (0,) * 3


def _code(
    kernel: launch.Kernel, keys: Tensor, centroids: Tensor, phi: Tensor | None, target: tuple[int, ...]
) -> None:
    batch, kv_heads, tokens, _ = keys.shape
    multiprocessors = launch.device_limits(keys.device).multiprocessors
    lines = batch * kv_heads * int(kernel.defines["WIDTH"])
    together = tokens < 8 or lines * tokens <= 64 * multiprocessors
    warps = lines * (tokens if together else -(-tokens // 32))
    threads = (
        32 if together else _CODING_THREADS
    )  # Lone warps spread over more of the multiprocessors' caches.
    blocks = min(-(-32 * warps // threads), 32 * multiprocessors)
    source = keys.data_ptr(), *keys.stride(), batch, kv_heads, tokens, centroids.data_ptr(), address(phi)
    kernel.launch(keys.device, blocks, threads, 0, (*source, blocks, together, *target))


def assign(points: Tensor, centroids: Tensor) -> Tensor:
    """Return the nearest centroids, uint8 [B, Hkv, n, m], of ``points`` [B, Hkv, n, m, d]."""
    codes, keys = points.new_empty(points.shape[:4], dtype=torch.uint8), points.flatten(3)
    kernel, tokens = tasks.append(Codec.of(centroids, keys.shape[3]), keys.dtype, False), keys.shape[2]
    _code(kernel, keys, centroids, None, (codes.data_ptr(), tokens, 0, tokens, 0, 0, 0))
    return codes


def append(state: State, keys: Tensor, mask: Tensor | None) -> None:
    """Code ``keys`` [B, Hkv, n, D] onto the end, or count them as rejected if they do not fit."""
    centroids, phi, codes, positions, counters = state
    mask = None if mask is None else mask.contiguous()
    sums = None if mask is None or keys.shape[2] == 1 else mask.cumsum(1)
    target = codes.data_ptr(), codes.shape[2], positions.data_ptr(), positions.shape[1], counters.data_ptr()
    kernel = tasks.append(Codec.of(centroids, keys.shape[3]), keys.dtype)
    _code(kernel, keys, centroids, phi, (*target, address(mask), address(sums)))


def _index_task(state: State) -> tasks.IndexTask:
    centroids, _, codes, positions, counters = state
    _, kv_heads, code_rows, _ = codes.shape
    places = positions.data_ptr(), positions.shape[1], counters.data_ptr()
    return tasks.IndexTask(centroids.data_ptr(), codes.data_ptr(), code_rows, *places, kv_heads)


def scores(state: State, query: Tensor, length: int) -> Tensor:
    """Return [B, H, length], with −inf at padding."""
    (batch, heads, dimensions), device, index = query.shape, query.device, _index_task(state)
    codec, limits = Codec.of(state.centroids, dimensions), launch.device_limits(device)
    result = query.new_full((batch, heads, length), -math.inf, dtype=torch.float32)
    splits, size = plans.splits_of(batch * heads, length, limits.multiprocessors), plans.table_bytes(codec, 1)
    blocks, spills = batch * heads * splits, size > limits.shared_bytes
    tables = state.codes.new_empty(blocks * size) if spills else None
    query, threads = query.contiguous(), plans.SURVEY_THREADS
    kernel = tasks.scores(
        tasks.Scoring(codec, torch.float32, query.dtype, heads // index.kv_heads), threads, spills
    )
    fields = (*index, query.data_ptr(), splits, result.data_ptr(), length, address(tables))
    kernel.launch(device, blocks, threads, size * (not spills), fields)
    return result


def _vectors(*tensors: Tensor) -> tasks.Vectors:
    """Read 16 bytes at once if every vector allows it."""
    dtype, dimensions = tensors[0].dtype, tensors[0].shape[3]
    piece, offsets = 16 // dtype.itemsize, dimensions
    for tensor in tensors:
        batch, head, token, column = tensor.stride()
        offsets |= batch | head | token | (column != 1) | tensor.data_ptr() // dtype.itemsize
    return tasks.Vectors(dtype, dimensions, 1 if offsets % piece else piece)


def list_tokens(
    index: tasks.IndexTask,
    scoring: tasks.Scoring,
    query: Tensor,
    budget: Budget,
    copies: int = 1,
    true_keys: Tensor | None = None,
    marks: tuple[int, int, int] = _NO_MARKS,
) -> Selection:
    """Launch a selection for a contiguous query [B, H, ...]. Each list goes to ``copies`` heads."""
    (top_k, sink, window, _, first), batch, device = budget, query.shape[0], query.device
    rows, capacity, size = (
        batch * index.kv_heads,
        index.capacity + -index.capacity % _PLAN_TOKENS,
        sink + top_k + window,
    )
    plan = plans.plan_select(
        scoring, None if true_keys is None else _vectors(true_keys), rows, capacity, top_k, device
    )
    scratch = query.new_empty(plan.scratch_bytes, dtype=torch.uint8) if plan.scratch_bytes else None
    start, source = address(scratch), (*index, sink, window, first, plan.shift)
    maxima, spill = start if plan.survey else 0, start + plan.maxima_bytes
    if survey := plan.survey:
        surveying = (*source, query.data_ptr(), survey.splits, maxima, plan.stretches, spill)
        survey.kernel.launch(device, survey.blocks, plans.SURVEY_THREADS, survey.shared_bytes, surveying)
    heads = index.kv_heads * scoring.group * copies
    indices = query.new_empty(batch, heads, size, dtype=torch.int64)
    lengths = indices.new_empty(batch, heads)
    fields = (
        *source,
        *(
            _NO_TRUE_KEYS
            if true_keys is None
            else (true_keys.data_ptr(), *true_keys.stride(), true_keys.shape[2])
        ),
        *(query.data_ptr(), top_k, plan.candidates, plan.slack, maxima, plan.stretches, plan.list_size),
        *(spill, plan.spill_bytes, indices.data_ptr(), lengths.data_ptr(), size, copies, *marks),
    )
    plan.kernel.launch(device, rows * scoring.group, plans.SELECT_THREADS, plan.shared_bytes, fields)
    return Selection(indices, lengths)


def select(state: State, query: Tensor, budget: Budget, true_keys: Tensor | None) -> Selection:
    """List each head's sink, best tokens and window."""
    (_, heads, dimensions), index = query.shape, _index_task(state)
    group, copies = heads // index.kv_heads, 1
    if budget.share_heads and group > 1:
        query, group, copies = query.unflatten(1, (-1, group)).mean(2, dtype=torch.float32), 1, group
    scoring = tasks.Scoring(Codec.of(state.centroids, dimensions), torch.float32, query.dtype, group)
    return list_tokens(index, scoring, query.contiguous(), budget, copies, true_keys)


def attend(
    query: Tensor, keys: Tensor, values: Tensor, selection: Selection, weights: Tensor | None, scale: float
) -> Tensor:
    """Return softmax attention over the listed tokens."""
    (batch, heads, dimensions), (_, kv_heads, tokens, _), device = query.shape, keys.shape, query.device
    indices, lengths, vectors = (
        selection.indices.contiguous(),
        selection.lengths.contiguous(),
        _vectors(keys, values),
    )
    kernel, merge = tasks.attend(vectors, None if weights is None else weights.dtype)
    splits, shared_bytes = plans.plan_attend(vectors, batch * heads, indices.shape[2], device)
    output = query.new_empty(batch, heads, dimensions)
    parts = (
        query.new_empty(batch * heads * splits * (dimensions + 2), dtype=torch.float32)
        if splits > 1
        else None
    )
    fields = (
        *(keys.data_ptr(), *keys.stride(), values.data_ptr(), *values.stride(), tokens),
        *(query.data_ptr(), *query.stride()),
        *((0, 0, 0, 0) if weights is None else (weights.data_ptr(), *weights.stride())),
        *(indices.data_ptr(), lengths.data_ptr(), indices.shape[2], heads, heads // kv_heads, splits, scale),
        *(address(parts), output.data_ptr()),
    )
    kernel.launch(device, batch * heads * splits, plans.ATTEND_THREADS, shared_bytes, fields)
    if parts is not None:
        threads = min(dimensions + -dimensions % 32, plans.ATTEND_THREADS)
        merge.launch(device, batch * heads, threads, 0, (parts.data_ptr(), splits, output.data_ptr()))
    return output
