"""Attention over listed tokens that are coded."""

import torch
from torch import Tensor

from ..._runtime import Kernel, kernel_variants
from ...attention import Selection
from ...attention._internal import LENGTH, Logits, Vectors, attend_to_list
from .._format import DIMENSIONS_MULTIPLE, Coded
from .coded import RARE, USUAL, coded_defines, state_fields, variant_of
from .decode_tokens import CODEBOOK_BYTES
from .stage_tokens import stage

_NAMES = ("attend_to_codes", "merge_parts")


@kernel_variants(
    [(name, *one, False) for one in USUAL for name in _NAMES] + [(_NAMES[0], *one, True) for one in USUAL],
    [(_NAMES[0], *one, False) for one in RARE],
)
def kernel(name: str, dtype: torch.dtype, dimensions: int, bits: int, staged: bool) -> Kernel:
    defines = coded_defines(dtype, dimensions, bits)
    return Kernel(__file__, name, WEIGHT=torch.float32, WEIGHTED=False, STAGED=staged, **defines)


def attend(
    state: Coded,
    counters: Tensor,
    query: Tensor,
    selection: Selection,
    window: int,
    logits: Logits,
    offloaded: bool,
    _: object,
) -> Tensor:
    variant, source = variant_of(state), state_fields(state)
    source.update(
        length=counters.data_ptr() + 8 * LENGTH, window=window, tokens=source["capacity"],
        group=query.shape[1] // source["kv_heads"], places=0, room=0,
    )  # fmt: skip
    if offloaded:
        codes, scales, (places, _) = stage(state[:2], selection)
        source.update(codes=codes.data_ptr(), scales=scales.data_ptr(), room=codes.shape[2])
        source["places"] = places.data_ptr()
    first, second = kernel(_NAMES[0], *variant, offloaded), kernel(_NAMES[1], *variant, False)
    block = Vectors(*variant[:2], DIMENSIONS_MULTIPLE), first.constants.THREADS, CODEBOOK_BYTES
    return attend_to_list(first, second, *block, source, query, selection, None, logits)
