"""A search on a GPU: prepare the queries, and then bound and refine the rows, a slab at a time."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.batches import as_vectors
from ..._runtime import Launch, address, allocator, cdiv, next_power_of_two, per_shape, without_autocast
from .._format import BLOCK, Rotation
from .._scoring import METRICS, Rows, score_dtype, search_by_products
from . import bound_groups, cublas, prepare_queries, refine_groups, row_tiles
from .codebook import MAX_WIDTH
from .rotate_vectors import rotate

_MOST_QUERIES, _MOST_QUERY_VALUES = 4096, 2**23
_MOST_BOUNDS, _MOST_GROUPS = 2**26, 2**19  # in a slab


class _Launches(NamedTuple):
    prepare: Launch
    bound: Launch
    refine: Launch
    new_workspace: Callable[[], Tensor]
    places: tuple[int, ...]  # in that: the queries' buffers, the bounds and the carried rows
    new_scores: Callable[[], Tensor]
    new_ids: Callable[[], Tensor]


@per_shape
def _bind(
    queries: int, dtype: torch.dtype, device: torch.device, bits: int, rotation: Rotation, k: int,
    metric: str, groups: int,
) -> _Launches:  # fmt: skip
    """A slab has up to so many groups."""
    shape, number, scores = row_tiles.shape_for(queries), METRICS.index(metric), score_dtype(dtype)
    sizes = prepare_queries.buffer_bytes(shape.padded(queries), rotation)
    *places, size = itertools.accumulate([*sizes, 4 * queries * groups, 16 * queries * k], initial=0)
    prepare = prepare_queries.bind(dtype, bits, device, queries, shape.padded(queries), rotation)
    return _Launches(
        prepare.with_fields(metric=number, are_integers=False),
        bound_groups.bind(bits, device, queries, groups, rotation).with_fields(metric=number),
        refine_groups.bind(bits, device, queries).with_fields(
            metric=number, blocks=rotation.width // BLOCK, group_rows=shape.group_rows, k=k,
            scores_are_doubles=scores is torch.float64,
        ),
        allocator((size,), torch.uint8, device), tuple(places), allocator((queries, k), scores, device),
        allocator((queries, k), torch.int64, device),
    )  # fmt: skip


def _search_together(
    queries: Tensor, rows: Rows, rotation: Rotation, k: int, metric: str
) -> tuple[Tensor, Tensor]:
    (x, stride), count, (height, _, bits) = as_vectors(queries), queries.shape[0], rows.codes.shape
    group_rows = row_tiles.shape_for(count).group_rows
    groups = 4 * cdiv(height, 4 * group_rows)
    # As a power of two, it changes seldom while an index grows.
    slab = min(next_power_of_two(groups), _MOST_GROUPS, _MOST_BOUNDS // count & -4)
    launches = _bind(count, x.dtype, x.device, bits, rotation, k, metric, slab)
    workspace = launches.new_workspace()
    base = workspace.data_ptr()
    digits, terms, rotated, dealt, bounds, carried = [base + place for place in launches.places]
    launches.prepare(
        x=x.data_ptr(), x_stride=stride, centre=address(rows.centre), digits=digits, terms=terms,
        rotated=rotated, dealt=dealt,
    )  # fmt: skip
    common = dict(
        codes=rows.codes.data_ptr(), scales=rows.scales.data_ptr(), lengths=address(rows.lengths),
        heights=address(rows.heights), allowed=address(rows.allowed), rows=height, terms=terms, bounds=bounds,
    )  # fmt: skip
    for first in range(0, groups, slab):
        common["first_row"], common["groups"] = first * group_rows, min(slab, groups - first)
        launches.bound(**common, digits=digits)
        if not first:  # The GPU has work by now.
            scores, ids = launches.new_scores(), launches.new_ids()
        launches.refine(
            **common, ids=address(rows.ids), rotated=rotated, carried=carried, scores=scores.data_ptr(),
            found=ids.data_ptr(),
        )  # fmt: skip
    return scores, ids


def search(queries: Tensor, rows: Rows, rotation: Rotation, k: int, metric: str) -> tuple[Tensor, Tensor]:
    if k > refine_groups.kernel(4).constants.MAX_K or rotation.width > MAX_WIDTH:
        with without_autocast(queries.device):
            return search_by_products(queries, rows, rotation, k, metric, rotate, cublas.multiply)
    most = min(_MOST_QUERIES, _MOST_QUERY_VALUES // rotation.width)
    if queries.shape[0] <= most:
        return _search_together(queries, rows, rotation, k, metric)
    found = [_search_together(piece, rows, rotation, k, metric) for piece in queries.split(most)]
    return torch.cat([scores for scores, _ in found]), torch.cat([ids for _, ids in found])
