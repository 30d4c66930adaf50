"""A decoding step on a GPU for a caller who keeps the codes as int64."""

import functools

import torch
from torch import Tensor

from .._runtime import launch
from .._runtime.memory import address
from . import _cuda_tasks as tasks
from ._cuda import list_tokens
from ._state import Budget, Selection

_THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 8


@functools.cache
def _plan(
    scoring: tasks.Scoring, key: torch.dtype, weight: torch.dtype, device: torch.device
) -> tuple[launch.Kernel, int, int, tuple[int, int]]:
    """Return the kernel, a key's bytes, the multiprocessors, and the size and bits of a weight of 1."""
    kernel = tasks.extend_codebook(scoring.codec, scoring.centroid, key)
    one = bytes(torch.ones(1, dtype=weight, device="cpu").view(torch.uint8).tolist())
    multiprocessors = launch.device_limits(device).multiprocessors
    return kernel, scoring.codec.width, multiprocessors, (len(one), int.from_bytes(one, "little"))


def step(
    query: Tensor,
    key: Tensor,
    weight: torch.dtype,
    budget: Budget,
    scoring: tasks.Scoring,
    centroids: Tensor,
    book: Tensor,
    phi: Tensor | None,
) -> tuple[Selection, Tensor, Tensor]:
    """Return the lists, the weights and the extended codebook."""
    if book.data_ptr() % 16:  # The kernel moves two codes at once.
        book = book.clone()
    (batch, kv_heads, tokens, _), strides, device = key.shape, key.stride(), key.device
    kernel, width, multiprocessors, one = _plan(scoring, key.dtype, weight, device)
    old, first, rows, code_rows = book.shape[1], budget.first, batch * kv_heads, tokens + -tokens % 8
    added = tokens - first - old
    extended = book.new_empty(batch, old + added, kv_heads, scoring.codec.subvectors) if added else book
    codes = book.new_empty(rows * code_rows * width // 8)
    weights = book.new_empty(batch, kv_heads * scoring.group, tokens, dtype=weight)
    coding = min(rows * added * width, multiprocessors)
    copying = min(-(-rows * tokens // _THREADS), _BLOCKS_PER_MULTIPROCESSOR * multiprocessors)
    new_keys = key.data_ptr() + (first + old) * strides[2] * key.element_size()
    index = tasks.IndexTask(centroids.data_ptr(), codes.data_ptr(), code_rows, 0, tokens, 0, kv_heads)
    source = new_keys, *strides, batch, kv_heads, added, index.centroids, address(phi)
    books, marks = (book.data_ptr(), old, extended.data_ptr() if added else 0), weights.data_ptr()
    fields = (*source, coding, copying, *books, index.codes, code_rows, first, marks, weights.nbytes)
    kernel.launch(device, coding + copying, _THREADS, 0, fields)
    return list_tokens(index, scoring, query.contiguous(), budget, 1, None, (marks, *one)), weights, extended
