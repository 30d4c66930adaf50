"""Nested-lattice codes on a GPU. It has ``reference.py``'s functions, for contiguous, aligned tensors."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime import launch
from ..._runtime.launch import Kernel
from . import cuda_tasks as tasks
from .code import Code
from .pairing import Pairing

_FEW_THREADS, _THREADS, _RESIDENT_BLOCKS = 128, 512, 2
_GROUP_BYTES, _LOOKUP_BYTES = 1024, 96 * 1024
_USES = 4  # An entry of shared memory must be read this often to pay for its making.
_LONG_ROW, _PART_BLOCKS = 256, 8 * _THREADS


def nearest_points(x: Tensor) -> Tensor:
    """Return the lattice point that is nearest to each block."""
    points = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
    task = tasks.NearestTask(x.data_ptr(), points.data_ptr(), len(x))
    tasks.nearest(x.dtype, x.shape[1]).launch(x.device, -(-len(x) // _FEW_THREADS), _FEW_THREADS, 0, task)
    return points


def encode(x: Tensor, code: Code) -> Tensor:
    """Return codes [count, levels + 1]."""
    codes = x.new_empty((len(x), code.levels + 1), dtype=code.index_dtype)
    fields = *code.units, *tasks.EncodeTask(x.data_ptr(), codes.data_ptr(), len(x), code.reach)
    tasks.encode(x.dtype, code).launch(x.device, -(-len(x) // _FEW_THREADS), _FEW_THREADS, 0, fields)
    return codes


def _codebook_bytes(code: Code) -> int:
    return code.entries * max(4, code.dimension)


def _is_worth_copying(code: Code, blocks: float) -> bool:
    return _codebook_bytes(code) <= _LOOKUP_BYTES and blocks * code.levels >= _USES * code.entries


def decode(codes: Tensor, codebook: Tensor, code: Code, dtype: torch.dtype) -> Tensor:
    """Return the vectors [..., K] of codes [..., blocks, levels + 1]."""
    x = codes.new_empty((*codes.shape[:-2], codes.shape[-2] * code.dimension), dtype=dtype)
    count, most = x.numel() // code.dimension, 4 * launch.device_limits(x.device).multiprocessors
    copies = count >= most * _THREADS and _is_worth_copying(code, count / most)
    blocks, threads = (most, _THREADS) if copies else (-(-count // _FEW_THREADS), _FEW_THREADS)
    task = tasks.DecodeTask(codebook.data_ptr(), codes.data_ptr(), x.data_ptr(), count, blocks * threads)
    kernel = tasks.decode(dtype, code, copies)
    kernel.launch(x.device, blocks, threads, copies * _codebook_bytes(code), (*code.units, *task))
    return x


class _Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    units: tuple[float, ...]
    layout: tuple[int, ...]
    parts: int
    early: bool


@functools.lru_cache(maxsize=1024)
def plan(device: torch.device, dtype: torch.dtype, code: Code, pairing: Pairing, blocks: int) -> _Plan:
    """Share out the products of queries of ``dtype``, which is an integer for codes."""
    limits, (outer, middle, rows) = launch.device_limits(device), pairing.axes
    places, most = outer.size * middle.size, _RESIDENT_BLOCKS * limits.multiprocessors
    is_large, parts = places * rows.size * blocks >= 4 * most * _THREADS, 1
    if blocks >= _LONG_ROW and places * rows.size < 8 * most:
        threads = lanes = _THREADS
        parts = max(1, min(most // (places * rows.size), blocks // _PART_BLOCKS))
    else:
        threads = _THREADS if is_large and rows.size * blocks >= 4 * _THREADS else _FEW_THREADS
        lanes = min(32, 1 << (blocks - 1 >> 2 * is_large).bit_length())
    groups = threads // lanes
    # The long-lived blocks of a launch that just fills the card are those that can gain from shared memory.
    tiles = min(-(-rows.size // groups), max(1, most // (places * parts)))
    height, table_bytes = rows.size / tiles, blocks * code.entries * max(4, dtype.itemsize)
    if (
        not rows.query_stride
        and table_bytes <= _LOOKUP_BYTES
        and height * code.levels >= _USES * code.entries
    ):
        lookup, shared_bytes = "TABLED", table_bytes
    elif _is_worth_copying(code, height * blocks / parts):
        lookup, shared_bytes = "COPIED", _codebook_bytes(code)
    else:
        lookup, shared_bytes, tiles = "READ", 0, min(-(-rows.size // groups), 4 * tiles)
    in_flight = 1 if rows.size < 8 * groups * tiles or code.levels > 4 else 2 if dtype.itemsize == 8 else 4
    return _Plan(
        tasks.dot(dtype, code, lookup, in_flight),
        places * tiles * parts,
        threads,
        _GROUP_BYTES + shared_bytes,
        code.units,
        (*outer, *middle, *rows, *tasks.SharesTask(blocks, lanes, tiles, parts)),
        parts,
        parts == 1 and limits.capability >= launch.HOPPER,
    )


def dot(queries: Tensor, codes: Tensor, codebook: Tensor, code: Code, pairing: Pairing) -> Tensor:
    """Return the products of floats [..., K], or of other codes, with the vectors of the codes."""
    device, dtype, partials, arrivals = codes.device, queries.dtype, 0, 0
    chosen = plan(device, dtype, code, pairing, codes.shape[-2])
    results = queries.new_empty(pairing.shape, dtype=dtype if dtype.is_floating_point else torch.float32)
    if chosen.parts > 1:
        count = results.numel()
        scratch = codes.new_empty(count * (chosen.parts + 1), dtype=torch.float64)
        partials, arrivals = scratch.data_ptr() + 8 * count, scratch.data_ptr()
        launch.clear_words(device, arrivals, count)
    addresses = (
        codebook.data_ptr(),
        queries.data_ptr(),
        codes.data_ptr(),
        results.data_ptr(),
        partials,
        arrivals,
    )
    fields = *chosen.units, *addresses, *chosen.layout
    chosen.kernel.launch(
        device, chosen.blocks, chosen.threads, chosen.shared_bytes, fields, False, chosen.early
    )
    return results
