"""Attention over listed tokens, with each list split among blocks and their parts merged."""

import torch
from torch import Tensor

from ..._runtime import (
    Fields,
    Kernel,
    Launch,
    address,
    cdiv,
    gpu,
    kernel_variants,
    next_power_of_two,
    per_shape,
)
from .._state import Logits, Selection
from . import codes
from .vectors import Vectors, vectors_fields

THREADS, _BLOCKS_PER_MULTIPROCESSOR, _TURNS_TO_START = 256, 2, 6
_NAMES = ("attend_to_tokens", "merge_parts")


@kernel_variants(
    usual=[(name, Vectors.sample(*one), None) for one in codes.USUAL for name in _NAMES],
    rare=[(_NAMES[0], Vectors.sample(*one), one[1]) for one in codes.RARE],
)
def kernel(name: str, vectors: Vectors, weight: torch.dtype | None) -> Kernel:
    weights = dict(WEIGHT=weight or torch.float32, WEIGHTED=weight is not None)
    return Kernel(__file__, name, **weights, **vectors.defines())


def _splits(lists: int, turns: int, blocks: int) -> int:
    """Return how many blocks to give a list, if ``blocks`` run at once. A crew takes a token a turn."""
    choices = range(1, min(max(turns // 8, 1), 32) + 1)
    return min(choices, key=lambda splits: cdiv(lists * splits, blocks) * (turns / splits + _TURNS_TO_START))


@per_shape
def _bind(
    attend: Kernel, merge: Kernel, vectors: Vectors, batch: int, heads: int, size: int, threads: int,
    own_bytes: int, device: torch.device,
) -> tuple[Launch, Launch, int]:  # fmt: skip
    crews = threads // min(32, next_power_of_two(vectors.dimensions // vectors.piece))
    blocks, lists = _BLOCKS_PER_MULTIPROCESSOR * gpu.limits(device).multiprocessors, batch * heads
    splits, width = _splits(lists, size // crews, blocks), vectors.dimensions
    shape = lists * splits, threads, max(4 * crews * (width + 2), own_bytes)
    first = attend.bind(device, *shape, list_size=size, heads=heads, splits=splits)
    second = merge.bind(device, lists, min(width + -width % 32, threads), splits=splits, heads=heads)
    return first, second, lists * splits * (width + 2) if splits > 1 else 0


def attend_to_list(
    attend: Kernel, merge_parts: Kernel, vectors: Vectors, threads: int, own_bytes: int, source: Fields,
    q: Tensor, selection: Selection, weights: Tensor | None, logits: Logits,
) -> Tensor:  # fmt: skip
    """Launch any kernel of ``attending.cuh``. Its ``source`` first uses ``own_bytes`` of shared memory."""
    (batch, heads, dimensions), by_query = q.shape, q.stride()
    indices, lengths = selection.indices.contiguous(), selection.lengths.contiguous()
    launch, merge, part_numbers = _bind(
        attend, merge_parts, vectors, batch, heads, indices.shape[2], threads, own_bytes, q.device
    )
    output, by_weight = (
        q.new_empty(batch, heads, dimensions),
        (0, 0, 0) if weights is None else weights.stride(),
    )
    parts = q.new_empty(part_numbers, dtype=torch.float32) if part_numbers else None
    sinks = None if logits.sinks is None else logits.sinks.float().contiguous()
    launch(
        **source, query=q.data_ptr(), query_batch_stride=by_query[0], query_head_stride=by_query[1],
        query_column_stride=by_query[2], scale=logits.scale, softcap=logits.softcap or 0.0,
        weights=address(weights), weights_batch_stride=by_weight[0], weights_head_stride=by_weight[1],
        weights_token_stride=by_weight[2], indices=indices.data_ptr(), lengths=lengths.data_ptr(),
        sinks=address(sinks), parts=address(parts), output=output.data_ptr(),
    )  # fmt: skip
    if parts is not None:
        merge(parts=parts.data_ptr(), sinks=address(sinks), output=output.data_ptr())
    return output


def attend(
    q: Tensor, k: Tensor, v: Tensor, selection: Selection, weights: Tensor | None, logits: Logits
) -> Tensor:
    vectors, weight = Vectors.of(k, v), None if weights is None else weights.dtype
    source = vectors_fields("keys", k) | vectors_fields("values", v)
    source["tokens"], source["group"] = k.shape[2], q.shape[1] // k.shape[1]
    first, second = kernel(_NAMES[0], vectors, weight), kernel(_NAMES[1], vectors, weight)
    return attend_to_list(first, second, vectors, THREADS, 0, source, q, selection, weights, logits)
