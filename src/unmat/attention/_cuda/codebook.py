"""A decoding step for a caller who keeps the codes as int64."""

import functools

import torch
from torch import Tensor

from ..._runtime import Kernel, address, aligned, cdiv, gpu, kernel_variants
from ..._runtime.memory import empty
from .._codec import Codec
from .._state import Budget, Codebook, Selection
from . import codes
from .select_tokens import rounded, selector
from .table import Scoring

_THREADS, _BLOCKS_PER_MULTIPROCESSOR = 256, 8


@kernel_variants((), [(codec, torch.bfloat16, key) for codec, key in (codes.USUAL[2], *codes.RARE)])
def kernel(codec: Codec, centroid: torch.dtype, key: torch.dtype) -> Kernel:
    return Kernel(__file__, "extend_codebook", KEY=key, **codes.codec_defines(codec, centroid))


@functools.cache
def _bits_of_one(dtype: torch.dtype) -> int:
    return int.from_bytes(torch.ones(1, dtype=dtype, device="cpu").view(torch.uint8).tolist(), "little")


def step(
    query: Tensor, key: Tensor, weight: torch.dtype, budget: Budget, codebook: Codebook
) -> tuple[Selection, Tensor, Tensor]:
    (codec, centroids, book, phi), first = codebook, budget.first
    (batch, kv_heads, tokens, _), strides, device, heads = key.shape, key.stride(), key.device, query.shape[1]
    book = aligned(book)  # The kernel moves two codes at once.
    old, rows, code_rows, width = book.shape[1], batch * kv_heads, tokens + -tokens % 8, codec.width
    added, multiprocessors = tokens - first - old, gpu.limits(device).multiprocessors
    shape, line = (batch, old + added, kv_heads, codec.subvectors), kv_heads * codec.subvectors
    extended = empty(shape, (shape[1] * line, line, shape[3], 1), torch.int64, device) if added else book
    packed = empty((rows * code_rows * width // 8,), (1,), torch.int64, device)
    weights = empty((batch, heads, tokens), (heads * tokens, tokens, 1), weight, device)
    coding = min(rows * added * width, multiprocessors)
    copying = min(cdiv(rows * tokens, _THREADS), _BLOCKS_PER_MULTIPROCESSOR * multiprocessors)
    index = dict(centroids=centroids.data_ptr(), codes=packed.data_ptr(), code_rows=code_rows)
    kernel(codec, centroids.dtype, key.dtype).bind(device, coding + copying, _THREADS).queue({
        "keys": key.data_ptr() + (first + old) * strides[2] * key.itemsize, "phi": address(phi), **index,
        "batch_stride": strides[0], "head_stride": strides[1], "token_stride": strides[2],
        "column_stride": strides[3], "batch": batch, "kv_heads": kv_heads, "tokens": added,
        "coding_blocks": coding, "copying_blocks": copying, "old_book": book.data_ptr(), "old_tokens": old,
        "new_book": extended.data_ptr() if added else 0, "offset": first,
        "weights": weights.data_ptr(), "weight_bytes": weights.nbytes,
    })  # fmt: skip
    scoring = Scoring(codec, centroids.dtype, query.dtype, heads // kv_heads)
    select = selector(scoring, None, batch, kv_heads, 1, rounded(tokens), budget, device)
    index.update(positions=0, capacity=tokens, counters=0)
    marks = dict(marks=weights.data_ptr(), mark_bytes=weight.itemsize, mark=_bits_of_one(weight))
    return select(query.contiguous(), index, marks), weights, extended
