"""Dot products straight from the codes."""

import torch
from torch import Tensor

from ...._core._cuda.groups import GROUP_BYTES
from ...._runtime import Kernel, Launch, cdiv, gpu, kernel_variants, per_shape
from ..code import Code
from ..pairing import Pairing
from . import code as shared
from .code import FEW_THREADS, LOOKUP_BYTES, SAMPLE, THREADS, USES

_RESIDENT_BLOCKS, _LONG_ROW, _PART_BLOCKS = 2, 256, 8 * THREADS


@kernel_variants(
    (),
    [(kind, SAMPLE, how, 4) for kind in (torch.float, torch.short) for how in ("READ", "COPIED", "TABLED")],
)
def kernel(dtype: torch.dtype, code: Code, lookup: str, rows: int) -> Kernel:
    """The queries are floats, or integer codes."""
    is_coded = not dtype.is_floating_point
    types = dict(ELEMENT=torch.float32 if is_coded else dtype, CODED=is_coded)
    return Kernel(__file__, "dot_nested", LOOKUP=lookup, ROWS=rows, **shared.code_defines(code) | types)


@per_shape
def bind(device: torch.device, dtype: torch.dtype, code: Code, pairing: Pairing, blocks: int) -> Launch:
    """Share out the products of vectors of so many ``blocks``."""
    limits, (outer, middle, rows) = gpu.limits(device), pairing.axes
    places, most = outer.size * middle.size, _RESIDENT_BLOCKS * limits.multiprocessors
    is_large, parts = places * rows.size * blocks >= 4 * most * THREADS, 1
    if blocks >= _LONG_ROW and places * rows.size < 8 * most:
        threads = lanes = THREADS
        parts = max(1, min(most // (places * rows.size), blocks // _PART_BLOCKS))
    else:
        threads = THREADS if is_large and rows.size * blocks >= 4 * THREADS else FEW_THREADS
        lanes = min(32, 1 << (blocks - 1 >> 2 * is_large).bit_length())
    groups = threads // lanes
    # The long-lived blocks of a launch that just fills the card are those that can gain from shared memory.
    tiles = min(cdiv(rows.size, groups), max(1, most // (places * parts)))
    height, table_bytes = rows.size / tiles, blocks * code.entries * max(4, dtype.itemsize)
    if not rows.query_stride and table_bytes <= LOOKUP_BYTES and height * code.levels >= USES * code.entries:
        lookup, shared_bytes = "TABLED", table_bytes
    elif shared.is_worth_copying(code, height * blocks / parts):
        lookup, shared_bytes = "COPIED", shared.codebook_bytes(code)
    else:
        lookup, shared_bytes, tiles = "READ", 0, min(cdiv(rows.size, groups), 4 * tiles)
    in_flight = 1 if rows.size < 8 * groups * tiles or code.levels > 4 else 2 if dtype.itemsize == 8 else 4
    axes = dict(outer=outer, middle=middle, rows=rows)
    return kernel(dtype, code._replace(scale=1.0), lookup, in_flight).bind(
        device, places * tiles * parts, threads, GROUP_BYTES + shared_bytes,
        pdl=parts == 1 and limits.capability >= gpu.HOPPER, **shared.unit_fields(code),
        **{f"{name}_{part}": value for name, axis in axes.items() for part, value in axis._asdict().items()},
        blocks=blocks, lanes=lanes, tiles=tiles, parts=parts,
    )  # fmt: skip


def dot(queries: Tensor, codes: Tensor, codebook: Tensor, code: Code, pairing: Pairing) -> Tensor:
    device, dtype, partials, arrivals = codes.device, queries.dtype, 0, 0
    launch = bind(device, dtype, code, pairing, codes.shape[-2])
    results = queries.new_empty(pairing.shape, dtype=dtype if dtype.is_floating_point else torch.float32)
    if (parts := launch.fields["parts"]) > 1:
        scratch = codes.new_empty((count := results.numel()) * (parts + 1), dtype=torch.float64)
        partials, arrivals = scratch.data_ptr() + 8 * count, scratch.data_ptr()
        gpu.clear_words(device, arrivals, count)
    launch(
        codebook=codebook.data_ptr(), queries=queries.data_ptr(), codes=codes.data_ptr(),
        results=results.data_ptr(), partials=partials, arrivals=arrivals,
    )  # fmt: skip
    return results
