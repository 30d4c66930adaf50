"""Writes out coded keys and values."""

import torch
from torch import Tensor

from ..._runtime import Kernel, cdiv, kernel_variants
from ...attention._internal import vectors_fields
from .._format import Coded
from .coded import RARE, USUAL, coded_defines, state_fields, variant_of

CODEBOOK_BYTES = 4 * 32 * 256


@kernel_variants(USUAL, RARE)
def kernel(dtype: torch.dtype, dimensions: int, bits: int) -> Kernel:
    return Kernel(__file__, "decode_tokens", **coded_defines(dtype, dimensions, bits))


def decode(state: Coded, keys: Tensor, values: Tensor, first: int, _: object) -> None:
    (batch, kv_heads, tokens, _size), built = keys.shape, kernel(*variant_of(state))
    tiles = cdiv(tokens, built.constants.TILE_TOKENS)
    built.bind(keys.device, batch * kv_heads * tiles, built.constants.THREADS, CODEBOOK_BYTES)(
        **state_fields(state), **vectors_fields("keys", keys), **vectors_fields("values", values),
        first=first, tokens=tokens, tiles=tiles,
    )  # fmt: skip
