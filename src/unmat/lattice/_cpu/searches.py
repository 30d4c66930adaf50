"""A search on a CPU: threads scan parts of the rows, and their shortlists are merged."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._runtime import cdiv
from ..._runtime.cpu import WORK_PER_CALL, run_in_threads, stop_if_cancelled
from .._format import BLOCK, Rotation, centre, codewords
from .._scoring import METRICS, Rows, score_dtype
from . import scans
from .byte_products import COLUMNS
from .tables import decoding_arrays, rotation_arrays

Array = NDArray[Any]

# For Gaussian rows, the sum of the levels from this one up is about `share` times the integers, plus noise.
# By the number of levels, and then from the second finest on: (share, the noise's deviation).
PARTIAL_SUMS: dict[int, list[tuple[float, float]]] = {
    1: [],
    2: [(0.845, 4.05)],
    3: [(0.963, 4.22), (0.838, 9.14)],
    4: [(0.99, 4.24), (0.96, 9.46), (0.859, 18.83)],
}
# At the coarsest level, a row that only just belongs is lost once in 4,000 times. Later, caution costs little.
_FIRST_DEVIATIONS, _LATER_DEVIATIONS = 3.5, 5.5
_LEAST_PRUNED_ROWS = 4096
_MOST_TABLES = {False: 1, True: 4}  # by whether they may prune. More queries share the rows' decoding.
_MOST_QUERIES, _WORK_PER_PART = 512, 2**21
_NO_DOUBLES, _NO_MASK, _NO_IDS = np.empty(0), np.empty(0, np.bool_), np.empty(0, np.int64)


@functools.cache
def _table_arrays(bits: int) -> tuple[Array, Array]:
    words = codewords().numpy()
    mean = words.mean(0)
    return (words - mean).T.astype(np.float32, order="C"), (2**bits - 1) * mean - centre(bits)


@functools.cache
def _stages(bits: int, prunes: bool) -> Array:
    stages = [(1.0, 0.0)]
    for level, (share, noise) in enumerate(PARTIAL_SUMS[bits], 1):
        deviations = _FIRST_DEVIATIONS if level == bits - 1 else _LATER_DEVIATIONS
        stages.append((2**level / share, deviations * noise / share if prunes else np.inf))
    return np.array(stages)


def _array(tensor: Tensor | None, missing: Array) -> Array:
    return missing if tensor is None else tensor.numpy()


def _scan(
    stored: tuple[Array, ...], metric: int, x: Array, weights: Array, bits: int, k: int, prunes: bool
) -> tuple[Array, Array]:
    """Return the heaps [parts, T, k] of the parts of the rows that threads took."""
    (count, width), rows = x.shape, len(stored[0])
    book, lookups = decoding_arrays(bits, width // BLOCK), width // BLOCK * bits
    if count <= _MOST_TABLES[prunes]:
        scan, work = scans.scan_by_tables, count * lookups // (bits if prunes else 1)
        prepared = (*scans.tabulated(x, *_table_arrays(bits)), _stages(bits, prunes))
    else:
        scan, work = scans.scan_by_tiles, lookups + cdiv(count, COLUMNS) * width // 4
        prepared = scans.rounded(x, book[1])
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
    for first in range(0, len(given), _MOST_QUERIES):
        own = slice(first, first + _MOST_QUERIES)
        x, weights, squares = scans.prepare(given[own], about, number, mixing, rotation.width)
        lists = _scan(stored, number, x, weights, bits, k, prunes)
        scans.finish(*lists, squares, number, names, scores.numpy()[own], ids.numpy()[own])
    return scores, ids
