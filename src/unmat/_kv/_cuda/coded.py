"""The macros and the fields of ``coded.cuh``."""

from typing import Any

import torch

from ..._runtime import Fields
from ...attention._internal import Vectors
from ...lattice._internal import code_defines
from .._format import DIMENSIONS_MULTIPLE, SEGMENT, Coded, signs

USUAL = [(dtype, size, 4) for dtype in (torch.bfloat16, torch.half) for size in (64, 128)]
RARE = [(torch.float32, 48, 3), (torch.half, 256, 2)]


def variant_of(state: Coded) -> tuple[torch.dtype, int, int]:
    """Return what a kernel is compiled for."""
    return state.exact.dtype, state.exact.shape[4], state.codes.shape[5]


def coded_defines(dtype: torch.dtype, dimensions: int, bits: int) -> dict[str, Any]:
    """Return those that all its kernels need."""
    is_flipped = (signs() < 0).view(-1, DIMENSIONS_MULTIPLE).long()
    flips = (is_flipped << torch.arange(DIMENSIONS_MULTIPLE, device="cpu")).sum(1)
    own = {"FLIPS": ",".join(map(str, flips.tolist())), "SEGMENT": SEGMENT}
    return Vectors(dtype, dimensions, DIMENSIONS_MULTIPLE).defines() | code_defines(bits) | own


def state_fields(state: Coded) -> Fields:
    """Return those of ``CodedArgs``."""
    fields: Fields = {name: array.data_ptr() for name, array in zip(Coded._fields, state, strict=True)}
    _, kv_heads, capacity, *_ = state.codes.shape
    return fields | {"kv_heads": kv_heads, "capacity": capacity, "sink": state.sink, "ring": state.ring}
