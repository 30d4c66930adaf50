"""The products on a GPU."""

from torch import Tensor

from .._runtime import launch
from .._runtime.memory import allocate
from . import _cuda_tiles
from ._cuda_plans import Product, plan
from ._cuda_tasks import MatrixTask, PiecesTask, VectorsTask
from ._layout import BLOCK_BITS, Layout


def _multiply(source: Tensor, seed: Tensor, layout: Layout, offset: int, width: int, lifts: bool) -> Tensor:
    device, vectors = source.device, source.shape[0]
    source = source if source.stride(1) == 1 else source.contiguous()
    target = source.new_empty(vectors, width if lifts else layout.sketch_dim)
    matrix = MatrixTask(seed.data_ptr(), layout.sketch_dim, offset, width, layout.bands, layout.scale)
    if _cuda_tiles.suits(layout, source.dtype, vectors):
        _cuda_tiles.multiply(source, target, matrix, layout.kind, lifts)
        return target
    product = Product(layout, source.dtype, lifts, vectors, offset % (1 << BLOCK_BITS), width)
    chosen, partials, arrivals = plan(product, device), 0, 0
    if chosen.pieces > 1 and (parts := chosen.tiles * chosen.pieces):
        sizes = parts * chosen.tile_sums * product.real_bytes, 4 * parts
        regions = allocate(device, *sizes)
        partials, arrivals = regions[0].address, regions[1].address
        launch.clear_words(device, arrivals, parts)
    fields = (
        *matrix,
        *VectorsTask(source.data_ptr(), target.data_ptr(), vectors, source.stride(0)),
        *PiecesTask(partials, arrivals, chosen.pieces, chosen.span),
        *chosen.own_fields,
    )
    chosen.kernel.launch(device, *chosen.shape, fields)
    return target


def project(x: Tensor, seed: Tensor, layout: Layout, offset: int) -> Tensor:
    """Multiply each row of ``x`` [B, width] by the columns from ``offset``: [B, sketch_dim]."""
    return _multiply(x, seed, layout, offset, x.shape[1], False)


def lift(y: Tensor, seed: Tensor, layout: Layout, offset: int, width: int) -> Tensor:
    """The adjoint of ``project``: from [B, sketch_dim] to [B, width]."""
    return _multiply(y, seed, layout, offset, width, True)
