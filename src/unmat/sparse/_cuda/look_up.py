"""Looks entries up."""

import torch
from torch import Tensor

from ..._runtime import streams
from ..._runtime.launch import Kernel
from ..._runtime.registry import kernel_variants
from . import table


@kernel_variants(table.HELD)
def kernel(dtype: torch.dtype) -> Kernel:
    return Kernel(__file__, "look_up", VALUE=dtype)


def lookup(header: Tensor, slots: Tensor, rows: Tensor, indices: Tensor, wait: bool) -> tuple[Tensor, bool]:
    length, width, device = indices.shape[1], rows.shape[1], header.device
    found, blocks = (
        rows.new_empty(length, width),
        max(1, table.blocks_for(table.patch_threads(length, width), device)),
    )
    fields = table.table_fields(header, slots, rows) | table.index_fields(indices)
    launch, reply = kernel(rows.dtype).bind(device, blocks, table.THREADS), streams.reply() if wait else None
    launch(**fields, blocks=blocks, found=found.data_ptr(), alarm=reply.expect(device) if reply else 0)
    return found, bool(reply and reply.wait())
