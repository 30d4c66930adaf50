"""Products by cuBLAS, with the matrix written out a tile at a time.

With many vectors, making each entry once beats making it for every 32 of them. Float64 has no other kernel,
and nor has Turing.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._core.batches import any_batch
from ..._runtime import Kernel, cdiv, gpu, kernel_variants, product_dtype, slices, without_autocast
from .._layout import GAUSSIAN, RADEMACHER, SPARSE_SIGN, Layout, Product
from .product import kind_defines, matrix_fields, seed_address

_MOST_SPARSE_ROWS = 2048  # Past this, multiplying by the zeros costs more than Tensor Cores save.
_TILE_BYTES, _TILE_ROWS = 2**24, 2048


@kernel_variants((), [(GAUSSIAN, torch.float64), (SPARSE_SIGN, torch.bfloat16)])
def kernel(kind: int, dtype: torch.dtype) -> Kernel:
    return Kernel(__file__, "write_entries", ELEMENT=dtype, **kind_defines(kind))


def suits(product: Product) -> bool:
    """Say whether a product should be taken this way."""
    layout, dtype, vectors = product.layout, product.dtype, product.vectors
    if dtype == torch.float64 or gpu.limits(product.device).capability < gpu.AMPERE:
        return layout.kind in (GAUSSIAN, RADEMACHER)
    if dtype == torch.float32:
        return False
    if layout.kind == SPARSE_SIGN:
        return vectors >= 1024 and layout.sketch_dim <= _MOST_SPARSE_ROWS
    if layout.kind == GAUSSIAN:
        return vectors >= (256 if dtype == torch.float16 else 1024)
    return layout.kind == RADEMACHER and vectors >= 2048


def _terms(
    seed: int, layout: Layout, offset: int, rows: slice, columns: slice, like: Tensor
) -> Iterator[Tensor]:
    """Yield tiles of the type of ``like`` whose sum is exactly this part of the unscaled matrix."""
    height, width = rows.stop - rows.start, columns.stop - columns.start
    is_split = layout.kind == GAUSSIAN and like.dtype == torch.bfloat16
    tile = like.new_empty(height, width, dtype=torch.float16 if is_split else like.dtype)
    warps, items = (chosen := kernel(layout.kind, tile.dtype)).constants.WARPS, chosen.constants.ITEMS
    blocks = cdiv(height * cdiv(width, 32 * items), warps)
    launch = chosen.bind(like.device, blocks, 32 * warps, seed=seed, **matrix_fields(layout))
    launch(offset=offset + columns.start, width=width, tile=tile.data_ptr(), top=rows.start, rows=height)
    yield (high := tile.to(like.dtype))
    if is_split:
        yield torch.sub(tile, high, out=high)


def _added(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    if a.itemsize > 2:
        return a @ b if total is None else total.addmm_(a, b)
    if total is None:
        return torch.mm(a, b, torch.float32)
    return torch.addmm(total, a, b, torch.float32, out=total)


def _working_dtype(x: Tensor) -> torch.dtype:
    """PyTorch sums bfloat16 into float32 only from Ampere on."""
    is_narrow = x.itemsize == 2 and gpu.limits(x.device).capability >= gpu.AMPERE
    return x.dtype if is_narrow else product_dtype(x.dtype, x.device)


@any_batch
def multiply(source: Tensor, recipe: Tensor, offset: int, product: Product) -> Tensor:
    """Take the backend's product."""
    layout, width, lifts, seed = product.layout, product.width, product.lifts, seed_address(recipe)
    height = min(layout.sketch_dim, _TILE_ROWS)
    target = source.new_empty(len(source), width if lifts else layout.sketch_dim)
    rows, working = slices(layout.sketch_dim, height), _working_dtype(source)
    tallest = height if working == source.dtype else max(height, len(source))  # with any converted vectors
    columns = slices(width, max(8, _TILE_BYTES // (tallest * working.itemsize) // 8 * 8))
    is_copied = source.stride(0) >= 2**31  # cuBLAS takes no such stride.
    with without_autocast(source.device):
        for lines in columns if lifts else rows:
            total = None
            for depths in rows if lifts else columns:
                place, part = (depths, lines) if lifts else (lines, depths), source[:, depths]
                part = part.to(working, memory_format=torch.contiguous_format, copy=is_copied)
                for tile in _terms(seed, layout, offset, *place, part):
                    total = _added(total, part, tile if lifts else tile.T)
            assert total is not None
            torch.mul(total, layout.scale, out=target[:, lines])
    return target
