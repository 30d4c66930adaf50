"""The lattice matrix on a GPU. Codes and scales are contiguous, and codes are aligned to 16 bytes."""

import torch
from torch import Tensor

from .._runtime import launch
from .._runtime.memory import address
from . import _beam, _cuda_tiles, _cuda_wide
from . import _cuda_tasks as tasks
from ._cuda_plans import plan
from ._cuda_tiles import decode, multiply_back, rotate, with_adjacent_values
from ._format import BLOCK, Rotation
from .reference import CANCELLATION

__all__ = ["decode", "distances", "encode", "integer_products", "multiply", "multiply_back", "rotate"]

_SEARCHING_WARPS, _SURVIVOR_BYTES = 4, 48
_DISTANCE_THREADS, _DISTANCE_QUERIES = 128, 8  # as in kernels/distances.cu
_FEW_ROWS = 32  # For more, decoding the other matrix is quicker than reading its codes again and again.


def encode(targets: Tensor, bits: int) -> Tensor:
    """Return the codes [count, bits] of ``_beam.targets`` [count, 8]."""
    device, count = targets.device, len(targets)
    codes = targets.new_empty((count, bits), dtype=torch.uint8)
    blocks = min(-(-count // _SEARCHING_WARPS), 12 * launch.device_limits(device).multiprocessors)
    task = tasks.EncodeTask(targets.data_ptr(), codes.data_ptr(), count, bits, blocks * _SEARCHING_WARPS)
    shared_bytes = _SEARCHING_WARPS * _beam.WIDTH * _SURVIVOR_BYTES
    tasks.encode().launch(device, blocks, 32 * _SEARCHING_WARPS, shared_bytes, task)
    return codes


def multiply(x: Tensor, codes: Tensor, scales: Tensor, rotation: Rotation, bias: Tensor | None) -> Tensor:
    """Return x Wᵀ + bias for vectors [T, features]. The bias is contiguous, and of x's type."""
    (rows, blocks, bits), device, vectors = codes.shape, x.device, x.shape[0]
    if (wide := _cuda_wide.plan(device, x.dtype, vectors, rows, BLOCK * blocks, bits)) is not None:
        return _cuda_wide.multiply(wide, x, codes, scales, rotation, bias)
    chosen = plan(device, x.dtype, vectors, rows, BLOCK * blocks, bits)
    if chosen is None:
        return _cuda_tiles.multiply(x, codes, scales, rotation, bias)
    x, parts, digits, summaries = with_adjacent_values(x), chosen.parts, 0, 0
    source = (
        rotation.features,
        BLOCK * blocks,
        rotation.seed,
        rotation.mixes,
        x.data_ptr(),
        vectors,
        x.stride(0),
    )
    y = x.new_empty((vectors, rows))
    if (first := chosen.preparation) is not None:
        scratch = codes.new_empty(first.scratch_bytes)
        digits = scratch.data_ptr()
        summaries, stage = digits + first.summaries_at, first.stage_at and digits + first.stage_at
        task = *source, digits, summaries, stage, parts.columns, parts.batch_pairs
        first.kernel.launch(
            device, first.blocks, first.threads, first.shared_bytes, task, False, chosen.early
        )
    fields = (
        *source,
        codes.data_ptr(),
        scales.data_ptr(),
        address(bias),
        y.data_ptr(),
        digits,
        summaries,
        *parts,
    )
    chosen.kernel.launch(
        device, chosen.blocks, chosen.threads, chosen.shared_bytes, fields, False, chosen.early
    )
    return y


def distances(
    cosines: Tensor,
    units: Tensor,
    query_lengths: Tensor,
    codes: Tensor,
    scales: Tensor,
    lengths: Tensor,
    rotation: Rotation,
    is_cosine: bool,
) -> Tensor:
    """Turn float32 cosines [T, rows] into distances, as the reference does."""
    (queries, rows), (_, blocks, bits) = cosines.shape, codes.shape
    result, rotated = cosines.new_empty(cosines.shape), rotate(units, rotation)
    arrays = cosines, result, rotated, query_lengths, codes, scales, lengths
    task = *map(address, arrays), queries, rows, blocks, is_cosine, CANCELLATION
    grid = -(-rows // _DISTANCE_THREADS) * -(-queries // _DISTANCE_QUERIES)
    tasks.distances(bits).launch(codes.device, grid, _DISTANCE_THREADS, 0, task)
    return result


def integer_products(a: Tensor, b: Tensor) -> Tensor:
    """Return the float32 products [rows of a, rows of b] of two matrices' integers."""
    if len(a) > _FEW_ROWS:
        return _cuda_tiles.integer_products(a, b)
    left, ones = decode(a, None, torch.float32), a.new_ones(len(b), dtype=torch.float32)
    return multiply(left, b, ones, Rotation(left.shape[1], 0, False), None)
