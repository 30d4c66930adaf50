"""Products by cuBLAS, with the matrix written out a tile at a time.

With many vectors, making each entry once beats making it for every 32 of them. Float64 has no other kernel.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._runtime.precision import without_autocast
from . import _cuda_tasks as tasks
from ._layout import GAUSSIAN, RADEMACHER, SPARSE_SIGN, Layout

_MOST_SPARSE_ROWS = 2048  # Past this, multiplying by the zeros costs more than Tensor Cores save.
_TILE_BYTES, _TILE_ROWS = 2**24, 2048
_WARPS, _WARP_ENTRIES = 8, 512


def suits(layout: Layout, dtype: torch.dtype, vectors: int) -> bool:
    """Say whether a product should be taken this way."""
    if dtype.itemsize > 2:
        return dtype == torch.float64 and layout.kind in (GAUSSIAN, RADEMACHER)
    if layout.kind == SPARSE_SIGN:
        return vectors >= 1024 and layout.sketch_dim <= _MOST_SPARSE_ROWS
    if layout.kind == GAUSSIAN:
        return vectors >= (256 if dtype == torch.float16 else 1024)
    return layout.kind == RADEMACHER and vectors >= 2048


def _cuts(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _terms(
    matrix: tasks.MatrixTask, kind: int, rows: slice, columns: slice, like: Tensor
) -> Iterator[Tensor]:
    """Yield tiles of the type of ``like`` whose sum is exactly this part of the unscaled matrix."""
    height, width = rows.stop - rows.start, columns.stop - columns.start
    is_split = tasks.needs_tf32(kind, like.dtype)
    tile = like.new_empty(height, width, dtype=torch.float16 if is_split else like.dtype)
    part = matrix._replace(offset=matrix.offset + columns.start, width=width)
    fields = *part, *tasks.EntriesTask(tile.data_ptr(), rows.start, height)
    blocks = -(-height * -(-width // _WARP_ENTRIES) // _WARPS)
    tasks.entries(kind, tile.dtype).launch(like.device, blocks, 32 * _WARPS, 0, fields)
    yield (high := tile.to(like.dtype))
    if is_split:
        yield torch.sub(tile, high, out=high)


def _added(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.float64:
        return a @ b if total is None else total.addmm_(a, b)
    if total is None:
        return torch.mm(a, b, torch.float32)
    return torch.addmm(total, a, b, torch.float32, out=total)


def multiply(source: Tensor, target: Tensor, matrix: tasks.MatrixTask, kind: int, lifts: bool) -> None:
    """Write the product of the matrix, or of its transpose, with each row of ``source`` to ``target``."""
    height = min(matrix.sketch_dim, _TILE_ROWS)
    rows = _cuts(matrix.sketch_dim, height)
    columns = _cuts(matrix.width, _TILE_BYTES // (height * source.itemsize) // 8 * 8)
    with without_autocast(source.device):
        for lines in columns if lifts else rows:
            total = None
            for depths in rows if lifts else columns:
                place = (depths, lines) if lifts else (lines, depths)
                for tile in _terms(matrix, kind, *place, source):
                    total = _added(total, source[:, depths], tile if lifts else tile.T)
            assert total is not None
            torch.mul(total, matrix.scale, out=target[:, lines])
