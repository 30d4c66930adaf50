"""Which kernel takes a product, and how its work is shared out. The sizes here mirror the kernels'."""

import functools
from typing import NamedTuple

import torch

from .._core._cuda_hadamard import PADDED_BLOCK
from .._runtime import launch
from .._runtime.launch import HOPPER, Kernel, Limits
from . import _cuda_tasks as tasks
from ._layout import BLOCK_BITS, GAUSSIAN, SPARSE_SIGN, SRHT, Layout

_DENSE_WARPS, _WARP_LINES = 8, 64
_SPARSE_WARPS, _SPARSE_STEP, _LEAST_SLOTS = 24, 128, 512
_MOST_TABLED = 64
_LIFT_THREADS, _LIFT_VECTORS = 256, 32


class Product(NamedTuple):
    """A product's sizes. Its columns start ``skipped`` places past a multiple of 1,024."""

    layout: Layout
    dtype: torch.dtype
    lifts: bool
    vectors: int
    skipped: int
    width: int

    @property
    def real_bytes(self) -> int:
        """The size of a sum."""
        return max(self.dtype.itemsize, 4)


class Plan(NamedTuple):
    """A launch. Each of ``tiles`` is cut in ``pieces`` of ``span`` steps, and has ``tile_sums`` to add up."""

    kernel: Kernel
    shape: tuple[int, int, int]  # blocks, threads and shared bytes
    own_fields: tuple[int, ...]
    pieces: int
    span: int
    tiles: int = 0
    tile_sums: int = 0


def _cut(tiles: int, steps: int, workers: int, overhead: int, most_rounds: int) -> tuple[int, int]:
    """Return the pieces and span that finish soonest, if a piece costs ``overhead`` steps more."""

    def duration(span: int) -> int:
        pieces = -(-steps // span)
        return -(-tiles * pieces // workers) * (span + overhead) + (overhead if pieces > 1 else 0)

    counts = [1, *(max(1, rounds * workers // tiles) for rounds in range(1, most_rounds + 1))]
    span = min((max(-(-steps // count), min(overhead, steps)) for count in counts), key=duration)
    return -(-steps // span), span


def _plan_dense(product: Product, limits: Limits) -> Plan:
    kind, dtype, octets = product.layout.kind, product.dtype, 1 if product.vectors <= 8 else 4
    sizes = product.layout.sketch_dim, product.skipped % 8 + product.width
    lines, depths = sizes[::-1] if product.lifts else sizes
    stage_depth = 256 // dtype.itemsize if tasks.needs_tf32(kind, dtype) else 256
    stage_bytes = 4096 * octets + 4 * stage_depth
    shared_bytes = 2 * stage_bytes + (2**16 if kind == GAUSSIAN else 16)
    workers = limits.multiprocessors * min(2 if octets == 1 else 1, limits.shared_bytes // shared_bytes)
    tiles = -(-lines // (_DENSE_WARPS * _WARP_LINES)) * -(-product.vectors // (8 * octets))
    pieces, span = _cut(tiles, -(-depths // stage_depth), workers, 2, 3)
    blocks = min(tiles * pieces, workers)
    own = tasks.DenseTask(blocks)
    kernel = tasks.dense(kind, dtype, product.lifts, octets, limits.capability == HOPPER)
    shape = blocks, 32 * _DENSE_WARPS, shared_bytes
    return Plan(kernel, shape, own, pieces, span, tiles * _DENSE_WARPS, _WARP_LINES * 8 * octets)


def _plan_srht(product: Product, limits: Limits) -> Plan:
    layout, warps, block = product.layout, 64 // product.real_bytes, 1 << BLOCK_BITS
    tiles = product.vectors * (1 if product.lifts else layout.bands)
    steps = -(-(product.skipped + product.width) // block)
    pieces, span = _cut(tiles, steps, limits.multiprocessors * warps, 1 if product.lifts else 3, 3)
    busy = min(warps, -(-tiles * pieces // limits.multiprocessors))
    blocks = min(limits.multiprocessors, -(-tiles * pieces // busy))
    shape = blocks, 32 * warps, warps * PADDED_BLOCK * product.real_bytes + 2 * block + 256 * _MOST_TABLED
    tabled = steps if layout.bands == 1 and steps <= _MOST_TABLED and product.vectors >= 4 * blocks else 0
    own = tasks.HadamardTask(min(layout.order_bits, BLOCK_BITS), tabled, blocks, busy)
    kernel = tasks.srht(product.dtype, product.lifts)
    return Plan(kernel, shape, own, pieces, span, 0 if product.lifts else tiles, block)


def _plan_sparse_lift(product: Product, limits: Limits) -> Plan:
    across = -(-product.width // _LIFT_THREADS)
    span = max(1, min(_LIFT_VECTORS, across * product.vectors // (8 * limits.multiprocessors)))
    shape = across * -(-product.vectors // span), _LIFT_THREADS, 128
    return Plan(tasks.sparse(product.dtype, True), shape, tasks.SparseTask(0, shape[0]), 1, span)


def _plan_sparse(product: Product, limits: Limits) -> Plan:
    bands, real_bytes = product.layout.bands, product.real_bytes
    height, most_slots = -(-product.layout.sketch_dim // bands), limits.shared_bytes // (8 * real_bytes)
    wanted = max(_LEAST_SLOTS, height + -height % 4)
    together = 16 // real_bytes if product.vectors > 1 and wanted * 16 // real_bytes <= most_slots else 1
    slots = min(wanted, most_slots // 4 * 4)
    room = slots * together * real_bytes
    most_warps = min(_SPARSE_WARPS, limits.shared_bytes // room)
    tiles = -(-product.vectors // together) * bands * -(-height // slots)
    steps = -(-product.width // _SPARSE_STEP)
    pieces, span = _cut(tiles, steps, limits.multiprocessors * most_warps, slots // 128, 1)
    warps = min(most_warps, -(-tiles * pieces // limits.multiprocessors))
    blocks = min(limits.multiprocessors, -(-tiles * pieces // warps))
    kernel = tasks.sparse(product.dtype, False, together, 9 if slots == _LEAST_SLOTS else 13)
    shape = blocks, 32 * warps, warps * room
    return Plan(kernel, shape, tasks.SparseTask(slots, blocks), pieces, span, tiles, slots * together)


@functools.lru_cache(maxsize=1024)
def plan(product: Product, device: torch.device) -> Plan:
    """Plan a product that is not empty. Gaussian and Rademacher ones are not float64."""
    limits = launch.device_limits(device)
    if product.layout.kind == SRHT:
        return _plan_srht(product, limits)
    if product.layout.kind == SPARSE_SIGN:
        return (_plan_sparse_lift if product.lifts else _plan_sparse)(product, limits)
    return _plan_dense(product, limits)
