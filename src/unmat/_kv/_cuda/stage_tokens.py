"""Copies the tokens that a step lists from the host to the GPU, once each."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime import Kernel, cdiv, kernel_variants
from ...attention import Selection


@kernel_variants([(16, 16), (16, 4)], [(2, 2)])
def kernel(first_piece_bytes: int, second_piece_bytes: int) -> Kernel:
    return Kernel(__file__, "stage_tokens", FIRST_BYTES=first_piece_bytes, SECOND_BYTES=second_piece_bytes)


def stage(arrays: Sequence[Tensor], selection: Selection) -> tuple[Tensor, Tensor, Selection]:
    """Return two arrays and lists that stand for those. ``arrays`` are whole, and [B, Hkv, capacity, ...]."""
    (batch, kv_heads, capacity, *_), (_, heads, size) = arrays[0].shape, selection.indices.shape
    indices, lengths = selection.indices.contiguous(), selection.lengths.contiguous()
    group, places = heads // kv_heads, torch.empty_like(indices)
    room, token_bytes = min(group * size, capacity), [array.stride(2) * array.itemsize for array in arrays]
    first, second = (array.new_empty(batch, kv_heads, room, *array.shape[3:]) for array in arrays)
    built = kernel(*(math.gcd(count, 16) for count in token_bytes))
    built.bind(indices.device, cdiv(indices.numel(), threads := built.constants.THREADS), threads, 0)(
        first_source=arrays[0].data_ptr(), first_target=first.data_ptr(), first_token_bytes=token_bytes[0],
        second_source=arrays[1].data_ptr(), second_target=second.data_ptr(),
        second_token_bytes=token_bytes[1], indices=indices.data_ptr(), lengths=lengths.data_ptr(),
        places=places.data_ptr(), lists=batch * heads, list_size=size, group=group, capacity=capacity,
        room=room,
    )  # fmt: skip
    return first, second, Selection(places, lengths)
