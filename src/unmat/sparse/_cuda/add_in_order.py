"""Sums floats in the order of their batch, after ``add_batch.cu`` has found each update's place."""

import torch
from torch import Tensor

from ..._runtime import FLOAT_TYPES, Fields, Kernel, kernel_variants
from .._values import HELD_AS
from . import table

_LOOK_AHEAD = 8  # values of a thread; twice as many in wide entries
_MAX_NARROW_WIDTH = 8  # With more columns, a lane for each is quicker than a lane for each update.
_LAYOUTS = (False, False), (True, False), (True, True)  # numbers, narrow rows and wide ones


@kernel_variants([(dtype, *one) for dtype in FLOAT_TYPES for one in _LAYOUTS])
def _variant(dtype: torch.dtype, has_rows: bool, is_wide: bool) -> Kernel:
    shape = dict(ROWS=has_rows, WIDE=is_wide, LOOK_AHEAD=_LOOK_AHEAD << is_wide)
    return Kernel(__file__, "add_in_order", VALUE=HELD_AS[dtype], INPUT=dtype, **shape)


def kernel(dtype: torch.dtype, width: int) -> Kernel:
    """Return the one for entries of so many numbers."""
    return _variant(dtype, width != 1, width > _MAX_NARROW_WIDTH)


def add(dtype: torch.dtype, places: Tensor, fields: Fields) -> None:
    """``fields`` are those of the table, the values and the floor."""
    (places, order), width = places.sort(stable=True), fields["width"]
    blocks = table.blocks_for(table.patch_threads(len(places), width), places.device)
    shared_bytes = table.THREADS * _LOOK_AHEAD * HELD_AS[dtype].itemsize
    launch = kernel(dtype, width).bind(places.device, blocks, table.THREADS, shared_bytes, **fields)
    launch(length=len(places), blocks=blocks, places=places.data_ptr(), order=order.data_ptr())
