"""Looks entries up."""

import torch
from torch import Tensor

from ..._runtime import Kernel, kernel_variants, streams
from . import table


@kernel_variants(table.HELD)
def kernel(dtype: torch.dtype) -> Kernel:
    return Kernel(__file__, "look_up", VALUE=dtype)


def lookup(header: Tensor, slots: Tensor, rows: Tensor, indices: Tensor, wait: bool) -> tuple[Tensor, bool]:
    length, width, device = indices.shape[1], rows.shape[1], header.device
    found = rows.new_empty(length, width)
    blocks = max(1, table.blocks_for(table.patch_threads(length, width), device))
    fields = table.table_fields(header, slots, rows) | table.index_fields(indices)
    launch, reply = kernel(rows.dtype).bind(device, blocks, table.THREADS), streams.reply() if wait else None
    launch(**fields, blocks=blocks, found=found.data_ptr(), alarm=reply.expect(device) if reply else 0)
    return found, bool(reply and reply.wait())
