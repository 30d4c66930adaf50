"""Attention over listed tokens, with each list split among blocks and their parts merged."""

import torch
from torch import Tensor

from ..._runtime import Kernel, Launch, address, gpu, kernel_variants, next_power_of_two, per_shape
from .._state import Selection
from . import codes
from .vectors import Vectors

THREADS, _BLOCKS_PER_MULTIPROCESSOR = 256, 2
_NAMES = ("attend_to_tokens", "merge_parts")


@kernel_variants(
    usual=[(name, Vectors.sample(*one), None) for one in codes.USUAL for name in _NAMES],
    rare=[(_NAMES[0], Vectors.sample(*one), one[1]) for one in codes.RARE],
)
def kernel(name: str, vectors: Vectors, weight: torch.dtype | None) -> Kernel:
    weights = dict(WEIGHT=weight or torch.float32, WEIGHTED=weight is not None)
    return Kernel(__file__, name, **weights, **vectors.defines())


@per_shape
def _bind(
    vectors: Vectors, weight: torch.dtype | None, batch: int, heads: int, size: int, device: torch.device
) -> tuple[Launch, Launch, int]:
    crews = THREADS // min(32, next_power_of_two(vectors.dimensions // vectors.piece))
    blocks, lists = _BLOCKS_PER_MULTIPROCESSOR * gpu.limits(device).multiprocessors, batch * heads
    splits, width = max(1, min(blocks // lists, size // (8 * crews), 32)), vectors.dimensions
    attend, merge = (kernel(name, vectors, weight) for name in _NAMES)
    shape = lists * splits, THREADS, 4 * crews * (width + 2)
    first = attend.bind(device, *shape, list_size=size, heads=heads, splits=splits)
    second = merge.bind(device, lists, min(width + -width % 32, THREADS), splits=splits)
    return first, second, lists * splits * (width + 2) if splits > 1 else 0


def attend(
    q: Tensor, k: Tensor, v: Tensor, selection: Selection, weights: Tensor | None, scale: float
) -> Tensor:
    (batch, heads, dimensions), (_, kv_heads, tokens, _) = q.shape, k.shape
    indices, lengths = selection.indices.contiguous(), selection.lengths.contiguous()
    weight, by_weight = (None, (0, 0, 0)) if weights is None else (weights.dtype, weights.stride())
    launch, merge, part_numbers = _bind(Vectors.of(k, v), weight, batch, heads, indices.shape[2], q.device)
    output, by_query, by_key = q.new_empty(batch, heads, dimensions), q.stride(), k.stride()
    by_value = v.stride()
    parts = q.new_empty(part_numbers, dtype=torch.float32) if part_numbers else None
    launch(
        query=q.data_ptr(), query_batch_stride=by_query[0], query_head_stride=by_query[1],
        query_column_stride=by_query[2], tokens=tokens, group=heads // kv_heads, scale=scale,
        keys_vectors=k.data_ptr(), keys_batch_stride=by_key[0], keys_head_stride=by_key[1],
        keys_token_stride=by_key[2], keys_column_stride=by_key[3],
        values_vectors=v.data_ptr(), values_batch_stride=by_value[0], values_head_stride=by_value[1],
        values_token_stride=by_value[2], values_column_stride=by_value[3],
        weights=address(weights), weights_batch_stride=by_weight[0], weights_head_stride=by_weight[1],
        weights_token_stride=by_weight[2], indices=indices.data_ptr(), lengths=lengths.data_ptr(),
        parts=address(parts), output=output.data_ptr(),
    )  # fmt: skip
    if parts is not None:
        merge(parts=parts.data_ptr(), output=output.data_ptr())
    return output
