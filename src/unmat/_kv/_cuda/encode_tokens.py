"""Codes keys and values: a prompt's, or those that a step moves out of the window."""

import torch
from torch import Tensor

from ..._runtime import Fields, Kernel, address, cdiv, contiguous, gpu, kernel_variants
from ...attention._internal import COUNTS, LENGTH, vectors_fields
from ...lattice._internal import FINENESS, PACKED_WORDS_BYTES, SEARCH_BYTES, UNITS, rounding_defines
from .._format import DIMENSIONS_MULTIPLE, SEGMENT, Coded
from .coded import RARE, USUAL, coded_defines, state_fields, variant_of


@kernel_variants(USUAL, RARE)
def kernel(dtype: torch.dtype, dimensions: int, bits: int) -> Kernel:
    defines = coded_defines(dtype, dimensions, bits) | rounding_defines(bits)
    return Kernel(__file__, "encode_tokens", **defines, UNITS_PER_DEVIATION=FINENESS / UNITS[bits])


def _launch(state: Coded, keys: Tensor, values: Tensor, tokens: int, waves: int, fields: Fields) -> None:
    built, rows = kernel(*variant_of(state)), keys.shape[0] * keys.shape[1]
    warps = built.constants.WARPS
    lanes = 2 * tokens * rows * keys.shape[3] // DIMENSIONS_MULTIPLE
    blocks = min(cdiv(lanes, 32 * warps), waves * gpu.limits(keys.device).multiprocessors)
    built.bind(keys.device, blocks, 32 * warps, warps * SEARCH_BYTES + PACKED_WORDS_BYTES)(
        **state_fields(state), **vectors_fields("keys", keys), **vectors_fields("values", values), **fields,
        rows=rows, warps=blocks * warps, tokens=tokens,
    )  # fmt: skip


def encode(state: Coded, keys: Tensor, values: Tensor, first: int, _: object) -> None:
    unused = dict.fromkeys(("length", "counts", "real", "window"), 0)
    _launch(state, keys, values, keys.shape[2], 12, unused | {"first": first})


def append(
    state: Coded, counters: Tensor, key: Tensor, value: Tensor, real: Tensor | None, window: int, _: object
) -> None:
    real, start = contiguous(real), counters.data_ptr()
    fields = {
        "length": start + 8 * LENGTH,
        "counts": start + 8 * COUNTS,
        "real": address(real),
        "window": window,
    }
    _launch(state, key, value, SEGMENT, 2, fields | {"first": 0})  # Most steps only start the blocks.
