"""Adds a batch."""

import torch
from torch import Tensor

from ..._core._cuda.groups import GROUP_BYTES, MAX_TEAM
from ..._runtime import Kernel, Launch, address, cdiv, gpu, kernel_variants, per_shape, streams
from .._store import ACCEPTED, SUM
from .._values import HELD_AS, Number
from . import add_in_order, table

_MAX_THREADS = 1024
_MAX_ALONE = 512  # Up to this many threads, one block is quicker than several and their barrier.
_SORT_WORDS = 5  # what torch.sort needs for each update, rounded up


@kernel_variants([(dtype, has_rows) for dtype in HELD_AS for has_rows in (False, True)])
def kernel(dtype: torch.dtype, has_rows: bool) -> Kernel:
    return Kernel(__file__, "add_batch", VALUE=HELD_AS[dtype], INPUT=dtype, ROWS=has_rows)


@per_shape
def _bind(dtype: torch.dtype, has_rows: bool, threads: int, device: torch.device) -> Launch:
    blocks, chosen = 1, kernel(dtype, has_rows)
    if threads > _MAX_ALONE:  # A team has at most one block to a multiprocessor.
        blocks = min(cdiv(threads, table.THREADS), gpu.limits(device).multiprocessors, MAX_TEAM)
        threads = min(cdiv(threads, 32 * blocks) * 32, _MAX_THREADS)
    shared_bytes = GROUP_BYTES + 16 * chosen.constants.CACHE_ENTRIES + 8 * threads
    return chosen.bind(device, blocks, threads, shared_bytes, cooperative=blocks > 1, blocks=blocks)


def add(
    header: Tensor, slots: Tensor, rows: Tensor, indices: Tensor, values: Tensor,
    reduce: int, floor: Number | None, in_order: bool, wait: bool,
) -> int:  # fmt: skip
    length, dtype, device = indices.shape[1], rows.dtype, header.device
    if not length:
        return ACCEPTED
    fields, strides, notes, places = table.table_fields(header, slots, rows), values.stride(), None, None
    has_rows, threads = fields["width"] != 1, table.patch_threads(length, fields["width"])
    launch = _bind(values.dtype, has_rows, threads, device)
    # Only a sum of floats depends on the order.
    in_order = in_order or torch.are_deterministic_algorithms_enabled()
    if in_order and reduce == SUM and dtype.is_floating_point:
        add_in_order.kernel(values.dtype, fields["width"]).load(device)
        notes, places = header.new_empty(_SORT_WORDS * length), header.new_empty(length, dtype=torch.int32)
    elif has_rows or length > launch.shape[0] * launch.shape[1]:
        notes = header.new_empty(length)
    fields.update(values=values.data_ptr(), value_stride=strides[0], column_stride=strides[-1])
    fields["clamps"], fields["floor"] = (0, 0) if floor is None else (1, table.bits_of(floor, dtype))
    reply = streams.reply() if wait else None
    launch.queue({
        **fields, **table.index_fields(indices), "reduce": reduce, "notes": address(notes),
        "places": address(places), "verdict": reply.expect(device) if reply else 0,
    })  # fmt: skip
    if places is not None:
        del notes
        add_in_order.add(values.dtype, places, fields)
    return reply.watch() if reply else ACCEPTED
