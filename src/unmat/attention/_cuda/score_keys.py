"""Writes out every key's score."""

import math

import torch
from torch import Tensor

from ..._runtime import Kernel, address, gpu, kernel_variants
from .._codec import Codec
from .._state import State
from . import table


@kernel_variants((), [(one, 512, one.group == 7) for one in (table.USUAL[2], *table.RARE)])
def kernel(scoring: table.Scoring, threads: int, spills: bool) -> Kernel:
    return scoring.kernel(__file__, "score_keys", THREADS=threads, TABLE_SPILLS=spills)


def scores(state: State, query: Tensor, length: int) -> Tensor:
    (batch, heads, dimensions), device, kv_heads = query.shape, query.device, state.codes.shape[1]
    codec, limits, query = Codec.of(state.centroids.shape, dimensions), gpu.limits(device), query.contiguous()
    scoring = table.Scoring(codec, torch.float32, query.dtype, heads // kv_heads)
    result = query.new_full((batch, heads, length), -math.inf, dtype=torch.float32)
    splits, size = table.splits_of(batch * heads, length, limits.multiprocessors), scoring.table_bytes(1)
    blocks, spills = batch * heads * splits, size > limits.shared_bytes
    tables = state.codes.new_empty(blocks * size) if spills else None
    kernel(scoring, table.THREADS, spills).bind(device, blocks, table.THREADS, size * (not spills))(
        **table.index_fields(state), kv_heads=kv_heads, query=query.data_ptr(), splits=splits,
        scores=result.data_ptr(), length=length, tables=address(tables),
    )  # fmt: skip
    return result
