"""Sums floats in the order of their batch, after ``add_batch.cu`` has found each update's place."""

import torch
from torch import Tensor

from ..._runtime import FLOAT_TYPES, Fields, Kernel, kernel_variants
from .._values import HELD_AS
from . import table

_LOOK_AHEAD = 8  # values of a thread; twice as many in rows


@kernel_variants([(dtype, has_rows) for dtype in FLOAT_TYPES for has_rows in (False, True)])
def kernel(dtype: torch.dtype, has_rows: bool) -> Kernel:
    return Kernel(
        __file__,
        "add_in_order",
        VALUE=HELD_AS[dtype],
        INPUT=dtype,
        ROWS=has_rows,
        LOOK_AHEAD=_LOOK_AHEAD << has_rows,
    )


def add(dtype: torch.dtype, places: Tensor, fields: Fields) -> None:
    """``fields`` are those of the table, the values and the floor."""
    (places, order), width = places.sort(stable=True), fields["width"]
    blocks = table.blocks_for(len(places) * max(width, 1), places.device)
    shared_bytes = 0 if width != 1 else table.THREADS * _LOOK_AHEAD * HELD_AS[dtype].itemsize
    launch = kernel(dtype, width != 1).bind(places.device, blocks, table.THREADS, shared_bytes, **fields)
    launch(length=len(places), blocks=blocks, places=places.data_ptr(), order=order.data_ptr())
