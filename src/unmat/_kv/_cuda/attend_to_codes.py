"""Attention over listed tokens that are coded."""

import torch
from torch import Tensor

from ..._runtime import Kernel, kernel_variants
from ...attention import Selection
from ...attention._internal import LENGTH, Logits, Vectors, attend_to_list
from .._format import DIMENSIONS_MULTIPLE, Coded
from .coded import RARE, USUAL, coded_defines, state_fields, variant_of
from .decode_tokens import CODEBOOK_BYTES

_NAMES = ("attend_to_codes", "merge_parts")


@kernel_variants([(name, *one) for one in USUAL for name in _NAMES], [(_NAMES[0], *one) for one in RARE])
def kernel(name: str, dtype: torch.dtype, dimensions: int, bits: int) -> Kernel:
    defines = coded_defines(dtype, dimensions, bits)
    return Kernel(__file__, name, WEIGHT=torch.float32, WEIGHTED=False, **defines)


def attend(
    state: Coded,
    counters: Tensor,
    query: Tensor,
    selection: Selection,
    window: int,
    logits: Logits,
    _: object,
) -> Tensor:
    variant, source = variant_of(state), state_fields(state)
    source.update(
        length=counters.data_ptr() + 8 * LENGTH, window=window, tokens=source["capacity"],
        group=query.shape[1] // source["kv_heads"],
    )  # fmt: skip
    first, second = kernel(_NAMES[0], *variant), kernel(_NAMES[1], *variant)
    block = Vectors(*variant[:2], DIMENSIONS_MULTIPLE), first.constants.THREADS, CODEBOOK_BYTES
    return attend_to_list(first, second, *block, source, query, selection, None, logits)
