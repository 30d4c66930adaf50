"""How a product straight from the codes is shared out over a GPU."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import torch

from .._runtime import launch
from .._runtime.launch import Kernel
from . import _cuda_tasks as tasks
from ._cuda_tasks import PartsTask, Shape
from ._format import SEGMENT

SHAPES_FILE = Path(__file__).with_name("launch_shapes.json")

_MAX_WIDTH = 120_000  # Beyond it, a sum could overflow 32 bits.
_MAX_HALF_VECTORS = 96  # Beyond it, decoding the matrix once for cuBLAS is quicker.
_MAX_SPAN = 8192
_OWN_SEGMENTS = 8  # More of them would take each block longer than a kernel of their own takes.
_FIXED_SHARED_BYTES, _SUMMARY_BYTES, _PAIR_BYTES = 256 * 32 * 4 + 16 * 32, 32, 16
_PREPARING_SHARED_BYTES, _STAGED_SEGMENT_BYTES = 256, 4 * SEGMENT


class Preparation(NamedTuple):
    """The launch that writes the digits. In its scratch, the summaries and any stage follow them."""

    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    summaries_at: int
    stage_at: int  # or 0, if the stage is in shared memory
    scratch_bytes: int


class Plan(NamedTuple):
    """The product's launch, and the one before it, unless its blocks make their own digits."""

    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    parts: PartsTask
    early: bool
    preparation: Preparation | None


def bucket(bits: int, column_tiles: int, rows_each: float) -> str:
    """Name the entry of the table of shapes, for so many rows to a multiprocessor."""
    digits = f"{8 * column_tiles} digits" if column_tiles else "own digits"
    height = "short" if rows_each <= 32 else "middling" if rows_each <= 64 else "tall"
    return f"{bits} bits, {digits}, {height}"


@functools.cache
def tuned() -> dict[str, list[int]]:
    """Read the table that ``benchmarks/tune_lattice.py`` writes."""
    return dict(json.loads(SHAPES_FILE.read_text("utf-8")))


def _column_tiles(vectors: int, columns: int, segments: int, shared_bytes: int) -> int:
    has_room = (columns + 4 * vectors) * segments * SEGMENT + 3 * _FIXED_SHARED_BYTES // 2 <= shared_bytes
    if columns <= 8 and has_room and (vectors == 1 or vectors * segments <= _OWN_SEGMENTS):
        return 0
    return 1 if columns <= 8 else 2 if columns <= 16 else 4


def spreading_bytes(limits: launch.Limits, blocks: int) -> int:
    """Return the shared memory that leaves a multiprocessor room for only its share of a few early blocks.

    They would otherwise all crowd onto those that the last kernel left idle.
    """
    share = -(-blocks // limits.multiprocessors)
    if limits.capability < launch.HOPPER or share > 2:
        return 0
    return limits.shared_bytes // (share + 1) + 1024


def _cluster(limits: launch.Limits, vectors: int, segments: int) -> int:
    """Half of the card is left for the product's blocks to start on."""
    most = min(segments, limits.multiprocessors // (2 * vectors)) if limits.capability == launch.HOPPER else 1
    return next((size for size in (8, 4, 2) if size <= most), 1)


def _preparation(
    limits: launch.Limits, dtype: torch.dtype, bits: int, vectors: int, segments: int, digit_bytes: int
) -> Preparation:
    cluster = _cluster(limits, vectors, segments)
    blocks, share = cluster * vectors, -(-segments // cluster)
    threads = min(1024, 128 << (share - 1).bit_length())  # a warp for each run
    shared_bytes = _PREPARING_SHARED_BYTES + _STAGED_SEGMENT_BYTES * share
    stage_at, end = 0, digit_bytes + _SUMMARY_BYTES * vectors
    if shared_bytes > limits.shared_bytes:
        shared_bytes, stage_at = _PREPARING_SHARED_BYTES, end
        end += _STAGED_SEGMENT_BYTES * segments * vectors
    shared_bytes = max(shared_bytes, spreading_bytes(limits, blocks))
    kernel = tasks.prepare(dtype, bits, cluster, threads)
    return Preparation(kernel, blocks, threads, shared_bytes, digit_bytes, stage_at, end)


@functools.lru_cache(maxsize=4096)
def plan(
    device: torch.device, dtype: torch.dtype, vectors: int, rows: int, width: int, bits: int
) -> Plan | None:
    """Return the launches, or None for a product that has to go, or is quicker, through tiles."""
    limits, digits, segments = launch.device_limits(device), dtype.itemsize, -(-width // SEGMENT)
    if dtype == torch.float64 or width > _MAX_WIDTH or (digits == 2 and vectors > _MAX_HALF_VECTORS):
        return None
    column_tiles = _column_tiles(vectors, vectors * digits, segments, limits.shared_bytes)
    columns = min(vectors * digits, 32)
    batches, batch_bytes = -(-vectors * digits // columns), columns * segments * SEGMENT
    stage_bytes = _STAGED_SEGMENT_BYTES * segments
    shape = Shape(*tuned()[bucket(bits, column_tiles, rows * batches / limits.multiprocessors)])

    fixed_bytes = _FIXED_SHARED_BYTES + (0 if column_tiles else batch_bytes + vectors * stage_bytes)
    group_rows = 16 * shape.row_tiles
    most_groups = min(_MAX_SPAN, (limits.shared_bytes - fixed_bytes) // (4 * columns + 8) - 4) // group_rows
    groups = -(-rows // group_rows)
    waves = -(-batches * -(-groups // most_groups) // limits.multiprocessors)
    span = group_rows * -(-groups // (waves * limits.multiprocessors // batches))
    preparation = None
    if column_tiles:
        preparation = _preparation(limits, dtype, bits, vectors, segments, batches * batch_bytes)
    return Plan(
        tasks.multiply(dtype, bits, column_tiles, shape),
        batches * -(-rows // span),
        shape.threads,
        fixed_bytes + 4 * columns * (span + 4) + 8 * span,
        PartsTask(rows, span, batches, columns, batch_bytes // _PAIR_BYTES, 1024 * shape.lead),
        limits.capability >= launch.HOPPER,
        preparation,
    )
