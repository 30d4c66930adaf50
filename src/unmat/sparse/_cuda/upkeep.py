"""The passes over a whole table."""

import torch
from torch import Tensor

from ..._runtime import Kernel, Launch, kernel_variants
from .._values import Number
from . import table


@kernel_variants(
    [(name, *held) for name in ("rewrite_entries", "list_entries", "fill_table") for held in table.HELD]
)
def kernel(name: str, dtype: torch.dtype) -> Kernel:
    return Kernel(__file__, name, VALUE=dtype)


def _bind(name: str, threads: int, header: Tensor, slots: Tensor, rows: Tensor) -> Launch:
    blocks, fields = table.blocks_for(threads, header.device), table.table_fields(header, slots, rows)
    return kernel(name, rows.dtype).bind(header.device, blocks, table.THREADS, blocks=blocks, **fields)


def rewrite(header: Tensor, slots: Tensor, rows: Tensor, action: int, first: Number, second: Number) -> None:
    # A whole GPU's worth of blocks, since a replay may find the table much larger.
    launch = _bind("rewrite_entries", 2**63, header, slots, rows)
    launch(action=action, first=table.bits_of(first, rows.dtype), second=table.bits_of(second, rows.dtype))


def list_entries(header: Tensor, slots: Tensor, rows: Tensor, keys: Tensor, values: Tensor) -> None:
    launch, listed = _bind("list_entries", slots.shape[0], header, slots, rows), header.new_zeros(1)
    launch(length=len(keys), keys=keys.data_ptr(), values=values.data_ptr(), listed=listed.data_ptr())


def fill(header: Tensor, slots: Tensor, rows: Tensor, keys: Tensor, values: Tensor) -> None:
    launch = _bind("fill_table", len(keys), header, slots, rows)
    launch(length=len(keys), keys=keys.data_ptr(), values=values.data_ptr(), listed=0)
