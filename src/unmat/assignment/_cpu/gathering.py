"""Copies the part of a matrix that its masks leave, turned so that rows are the short side."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, void
from numba.extending import intrinsic

from ..._core._cpu.distances import Array
from ..._runtime.cpu import jit
from ..._runtime.simd import LONG, array_of, load, prefetch, store, transposed

_TILE, _STRIP = 8, 128
_AHEAD = 2 * _TILE  # A strip has more lines than the processor follows by itself.


@jit
def unmasked(mask: Array, problem: int, size: int) -> Array:
    """Return the numbers of a problem's lines that take part. An empty mask is none."""
    ids, count = np.empty(size, np.int64), 0
    for k in range(size):
        ids[count] = k
        count += len(mask) == 0 or mask[problem, k]
    return ids[:count]


@intrinsic
def _turn_tile(typing: Any, source: Any, target: Any, top: Any, left: Any) -> Any:
    """Transpose the tile whose corner is ``source[top, left]`` to ``target[left, top]``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        of_source, of_target = (array_of(context, builder, signature, arguments, k) for k in (0, 1))

        def places(array: Any, top: Any, left: Any) -> list[Any]:
            width = builder.extract_value(array.shape, 1)
            return [builder.add(builder.mul(builder.add(top, LONG(k)), width), left) for k in range(_TILE)]

        kind, corner = ir.VectorType(of_source.data.type.pointee, _TILE), arguments[2:]
        starts = places(of_source, *corner)
        for start in starts:
            prefetch(builder, builder.gep(of_source.data, [builder.add(start, LONG(_AHEAD))]), 2)
        rows = [load(builder, kind, of_source.data, start) for start in starts]
        for column, place in zip(transposed(builder, rows), places(of_target, *corner[::-1]), strict=True):
            store(builder, column, of_target.data, place)

    return void(source, target, int64, int64), generate


@jit
def gathered(stored: Array, row_ids: Array, col_ids: Array, turned: bool) -> Array:
    """Return those rows and columns of ``stored``, or of its transpose."""
    n, m = len(row_ids), len(col_ids)
    if (n, m) == stored.shape and not turned:
        return stored
    matrix = np.empty((n, m), stored.dtype)
    # A strip's lines stay in the cache while they are turned, unless their stride puts them in a few sets.
    strip = m if not turned else _STRIP if stored.strides[0] % 512 else _TILE
    if turned and (m, n) == stored.shape and n >= _TILE:
        for first in range(0, m, strip):
            for i in range(0, n, _TILE):
                for j in range(first, min(first + strip, m), _TILE):  # The last tiles overlap others.
                    _turn_tile(stored, matrix, min(j, m - _TILE), min(i, n - _TILE))
        return matrix
    rows, cols = row_ids.astype(np.uint64), col_ids.astype(np.uint64)  # Unsigned indices need no sign test.
    for first in range(0, m, max(strip, 1)):
        for i in range(n):
            row = rows[i]
            for j in range(np.uint64(first), np.uint64(min(first + strip, m))):
                matrix[i, j] = stored[cols[j], row] if turned else stored[row, cols[j]]
    return matrix
