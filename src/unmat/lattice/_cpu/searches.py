"""A search on a CPU: threads scan parts of the rows, and their shortlists are merged."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._runtime import cdiv, slices
from ..._runtime.cpu import WORK_PER_CALL, run_in_threads, stop_if_cancelled
from .._format import BLOCK, Rotation
from .._scoring import METRICS, Rows, score_dtype
from . import scans, table_scan, tile_scan
from .byte_lookups import is_supported as _has_byte_lookups
from .byte_products import COLUMNS
from .tables import decoding_arrays, rotation_arrays

Array = NDArray[Any]

_LEAST_PRUNED_ROWS = 4096
_MOST_QUERIES, _WORK_PER_PART = 512, 2**19
_NO_DOUBLES, _NO_MASK, _NO_IDS = np.empty(0), np.empty(0, np.bool_), np.empty(0, np.int64)


def _array(tensor: Tensor | None, missing: Array) -> Array:
    return missing if tensor is None else tensor.numpy()


def _scan(
    stored: tuple[Array, ...], metric: int, x: Array, weights: Array, bits: int, k: int, prunes: bool
) -> tuple[Array, Array]:
    """Return the heaps [parts, T, k] of the parts of the rows that threads took."""
    (count, width), rows = x.shape, len(stored[0])
    book, lookups = decoding_arrays(bits, width // BLOCK), width // BLOCK * bits
    by_permutes = _has_byte_lookups()
    per_query = width // 32 if by_permutes else lookups // (bits if prunes else 1)
    # Any more queries had better share the rows' decoding. A table's sums must fit in 32 bits.
    if count * per_query <= lookups and 256 * width < 2**31:
        scan, work = table_scan.scan, count * per_query
        prepared = *table_scan.tabulated(x, bits, prunes), by_permutes
    else:
        scan, work = tile_scan.scan, lookups + cdiv(count, COLUMNS) * width // 4
        prepared = tile_scan.rounded(x, book[1])
    parts = max(1, min(torch.get_num_threads(), rows * work // _WORK_PER_PART, rows // (4 * k)))
    merits, found = np.full((parts, count, k), -np.inf), np.full((parts, count, k), -1)
    height = max(1, 16 * WORK_PER_CALL // (count * width))  # Every row might have to be scored exactly.

    loop = functools.partial(scan, stored, metric, x, weights, book, (0,) * bits, prepared)

    def scan_parts(first: int, end: int) -> None:
        for part in range(first, end):
            start, stop = rows * part // parts, rows * (part + 1) // parts
            for top in range(start, stop, height):
                stop_if_cancelled()
                loop((merits[part], found[part]), top, min(top + height, stop))

    run_in_threads(scan_parts, parts, rows * work // parts if parts > 1 else 0)
    return merits, found


def search(queries: Tensor, rows: Rows, rotation: Rotation, k: int, metric: str) -> tuple[Tensor, Tensor]:
    (height, _, bits), number, mixing = rows.codes.shape, METRICS.index(metric), rotation_arrays(rotation)
    lengths, heights, about = (_array(part, _NO_DOUBLES) for part in rows[2:5])
    codes, allowed = rows.codes.numpy().reshape(height, -1), _array(rows.allowed, _NO_MASK)
    stored, names = (codes, rows.scales.numpy(), lengths, heights, allowed), _array(rows.ids, _NO_IDS)
    given = queries.detach().double().contiguous().numpy()
    prunes = rows.centre is not None and height >= _LEAST_PRUNED_ROWS
    scores = queries.new_empty(len(given), k, dtype=score_dtype(queries.dtype))
    ids = queries.new_empty(len(given), k, dtype=torch.int64)
    for own in slices(len(given), _MOST_QUERIES):
        x, weights, squares = scans.prepare(given[own], about, number, mixing, rotation.width)
        lists = _scan(stored, number, x, weights, bits, k, prunes)
        scans.finish(*lists, squares, number, names, scores.numpy()[own], ids.numpy()[own])
    return scores, ids
