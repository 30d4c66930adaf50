"""A search on a GPU: prepare the queries, and then bound and refine the rows, a slab at a time.

For one query, the host's time until the second launch adds to the kernels', so little comes before it.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.batches import as_vectors
from ..._runtime import Launch, address, allocator, cdiv, per_shape, without_autocast
from .._format import BLOCK, Rotation, largest_integer
from .._scoring import METRICS, Rows, score_dtype, search_by_products
from . import bound_groups, bound_groups_sm90, cublas, prepare_queries, refine_groups, sweep
from .codebook import MAX_WIDTH
from .rotate_vectors import rotate

_MOST_QUERIES, _MOST_QUERY_VALUES = 4096, 2**23
_MOST_BOUNDS, _MOST_GROUPS = 2**26, 2**19  # in a slab
_CHANGING_FIELDS = "digits", "terms", "x", "centre", "rotated", "dealt", "x_stride"  # of the first launch


class _Search(NamedTuple):
    prepare: Launch
    bound: Launch
    refine: list[Launch]
    group_rows: int
    slab_rows: int
    new_workspace: Callable[[], Tensor]
    places: tuple[int, ...]  # in that: the queries' buffers, the bounds, the carried list and the splits'
    new_scores: Callable[[], Tensor]
    new_ids: Callable[[], Tensor]

    def run(self, queries: Tensor, rows: Rows, height: int) -> tuple[Tensor, Tensor]:
        prepare, bound, refine, group_rows, slab_rows, new_workspace, places, new_scores, new_ids = self
        codes, scales, lengths, heights, centre, allowed, names = rows
        (x, stride), workspace = as_vectors(queries), new_workspace()
        base = workspace.data_ptr()
        digits, terms, rotated, dealt, bounds, carried, split_lists = [base + place for place in places]
        prepare.queue({
            "digits": digits, "terms": terms, "x": x.data_ptr(), "centre": address(centre),
            "rotated": rotated, "dealt": dealt, "x_stride": stride,
        })  # fmt: skip
        for first in range(0, height, slab_rows):
            slab = {
                "codes": codes.data_ptr(), "rows": height, "first_row": first, "digits": digits,
                "groups": 4 * cdiv(min(slab_rows, height - first), 4 * group_rows), "bounds": bounds,
                "scales": scales.data_ptr(), "lengths": address(lengths), "heights": address(heights),
                "allowed": address(allowed), "terms": terms,
            }  # fmt: skip
            bound.queue(slab)
            if not first:
                scores, ids = new_scores(), new_ids()
            slab.update(
                ids=address(names), rotated=rotated, carried=carried, split_lists=split_lists,
                scores=scores.data_ptr(), found=ids.data_ptr(),
            )  # fmt: skip
            for launch in refine:
                launch.queue(slab)
        return scores, ids


def _sum_error(width: int, bits: int) -> float:
    """A query's integers are each off by up to a half, and the bounds' unit is 1,024 of them.

    The rest covers the low bits that a sum drops, and float32's rounding.
    """
    return 1.1 * width * largest_integer(bits) / 2048 + 4


@per_shape
def _bind(
    queries: int, dtype: torch.dtype, device: torch.device, bits: int, rotation: Rotation, k: int,
    metric: str, row_digits: int,
) -> Callable[[Tensor, Rows, int], tuple[Tensor, Tensor]]:  # fmt: skip
    """The number of rows has so many binary digits, which seldom changes while an index grows."""
    if k > refine_groups.choose(bits, device).constants.MAX_K or rotation.width > MAX_WIDTH:
        return lambda x, rows, _: _by_products(x, rows, rotation, k, metric)
    if queries > (most := min(_MOST_QUERIES, _MOST_QUERY_VALUES // rotation.width)):
        return lambda x, rows, _: _in_pieces(x.split(most), rows, rotation, k, metric)
    steps, number, scores = prepare_queries.count_steps(rotation), METRICS.index(metric), score_dtype(dtype)
    kernel, shape, shared_bytes = bound_groups_sm90.choose(
        bits, queries, steps, device
    ) or bound_groups.choose(bits, queries)
    groups = min(max(4, 2**row_digits // shape.group_rows), _MOST_GROUPS, _MOST_BOUNDS // queries & -4)
    merits = dict(metric=number, error=_sum_error(rotation.width, bits))
    prepare = prepare_queries.bind(dtype, bits, device, queries, shape.padded(queries), rotation)
    prepare = prepare.with_fields(metric=number, are_integers=False).packed(*_CHANGING_FIELDS)
    bound = sweep.bind(kernel, shape, shared_bytes, device, queries, groups, rotation)
    splits = refine_groups.count_splits(device, queries, k)
    refine = refine_groups.bind(bits, device, queries, splits, dict(
        merits, blocks=rotation.width // BLOCK, steps=steps, queries=queries, group_rows=shape.group_rows,
        k=k, scores_are_doubles=scores is torch.float64,
    ))  # fmt: skip
    sizes = prepare_queries.buffer_bytes(shape.padded(queries), rotation)
    lists = 16 * queries * k, 16 * queries * splits * k
    *places, size = itertools.accumulate([*sizes, 4 * queries * groups, *lists], initial=0)
    return _Search(
        prepare, bound.with_fields(**merits), refine, shape.group_rows, groups * shape.group_rows,
        allocator((size,), torch.uint8, device), tuple(places), allocator((queries, k), scores, device),
        allocator((queries, k), torch.int64, device),
    ).run  # fmt: skip


def _by_products(
    queries: Tensor, rows: Rows, rotation: Rotation, k: int, metric: str
) -> tuple[Tensor, Tensor]:
    with without_autocast(queries.device):
        return search_by_products(queries, rows, rotation, k, metric, rotate, cublas.multiply)


def _in_pieces(
    pieces: tuple[Tensor, ...], rows: Rows, rotation: Rotation, k: int, metric: str
) -> tuple[Tensor, Tensor]:
    scores, ids = zip(*(search(piece, rows, rotation, k, metric) for piece in pieces), strict=True)
    return torch.cat(scores), torch.cat(ids)


def search(queries: Tensor, rows: Rows, rotation: Rotation, k: int, metric: str) -> tuple[Tensor, Tensor]:
    height, _, bits = rows.codes.shape
    kind = queries.shape[0], queries.dtype, queries.device
    return _bind(*kind, bits, rotation, k, metric, (height - 1).bit_length())(queries, rows, height)
