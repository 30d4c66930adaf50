"""Products of a tile's codes with columns of bytes, in which no decoded weight is stored.

The circuit leaves one coordinate of four blocks in a word, and a row in each word of a vector. So with the
columns in that order, a dot product of bytes adds straight to the rows' sums.
"""

import itertools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, void
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from ..._runtime.cpu import jit
from ..._runtime.simd import (
    BYTE,
    INT,
    LONG,
    array_of,
    concatenated,
    cpu_features,
    load,
    prefetch,
    splat,
    store,
)
from .bit_slices import as_part, emit_digits
from .byte_products import adder_for

Array = NDArray[Any]

ROWS = 16
_RUN = 8  # blocks


@jit
def lay_column(digits: Array, runs: Array, column: int) -> None:
    """Write a column's digits in ``runs`` [runs, columns, 2 sets × 8 coordinates × 4 blocks]."""
    for run in range(np.uint64(len(runs))):
        for k in range(64):
            weight = np.uint64(k // 32 * 32 + k % 4 * 8 + k // 4 % 8)
            runs[run, np.uint64(column), k] = digits[np.uint64(64) * run + weight]


def _read_parts(builder: Any, starts: list[Any], bits: int) -> list[list[Any]]:
    """Read a run of each row, so that the digits come out in the rows' order."""
    kind = ir.VectorType(BYTE, _RUN * bits)
    rows = [load(builder, kind, start, LONG(0)) for part in range(4) for start in starts[part::4]]
    parts = concatenated(builder, rows, 4)
    return [
        [as_part(builder, part, range(first, part.type.count, kind.count), bits) for part in parts]
        for first in (0, 4 * bits)
    ]


def emit_products(
    builder: Any, features: set[str], pointers: list[Any], runs: Any, count: Any, bits: int
) -> None:
    """Emit the code of ``multiply_codes`` for these pointers to bytes, and an even count of columns."""
    (codes, columns, sums), (lanes, add) = pointers, adder_for(builder, features)
    vector, row_bytes = ir.VectorType(INT, lanes), builder.mul(runs, LONG(_RUN * bits))

    def after(pointer: Any, steps: Any, size: int) -> Any:
        return builder.gep(pointer, [builder.mul(steps, LONG(size))])

    with (
        cgutils.for_range_slice(builder, LONG(0), LONG(ROWS), LONG(lanes)) as (top, _),
        cgutils.for_range(builder, runs) as run,
    ):
        rows = builder.gep(codes, [builder.mul(top, row_bytes)])
        coming = after(after(rows, row_bytes, lanes), run.index, lanes * _RUN * bits)
        for line in range(0, lanes * _RUN * bits, 64):
            prefetch(builder, builder.gep(coming, [LONG(line)]), 2)
        starts = [after(after(rows, run.index, _RUN * bits), row_bytes, row) for row in range(lanes)]
        sets = emit_digits(builder, features, _read_parts(builder, starts, bits), bits)
        digits = [builder.bitcast(coordinate, vector) for own in sets for coordinate in own]
        of_run = after(columns, builder.mul(run.index, count), 64)
        with cgutils.for_range_slice(builder, LONG(0), count, LONG(2)) as (left, _):
            words, target = after(of_run, left, 64), after(after(sums, left, 4 * ROWS), top, 4)
            places = [LONG(4 * ROWS * column) for column in range(2)]
            # Two sums for each column hide the latency. The columns take turns, so a digit is read once.
            totals = [[load(builder, vector, target, place), vector(None)] for place in places]
            for k, column in itertools.product(range(8), range(2)):
                factors = (load(builder, INT, words, LONG(64 * column + 4 * at)) for at in (k, k + 8))
                terms = zip(digits[k::8], (splat(builder, word, lanes) for word in factors), strict=True)
                totals[column][k % 2] = add(totals[column][k % 2], list(terms))
            for both, place in zip(totals, places, strict=True):
                store(builder, builder.add(*both), target, place)


@intrinsic
def multiply_codes(typing: Any, codes: Any, top: Any, runs: Any, sums: Any, levels: Any) -> Any:
    """Add to int32 ``sums`` [columns, ROWS] the products of the rows from ``top`` on. All are contiguous."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        arrays = [array_of(context, builder, signature, arguments, k) for k in (0, 2, 3)]
        pointers = [builder.bitcast(array.data, BYTE.as_pointer()) for array in arrays]
        pointers[0] = builder.gep(
            pointers[0], [builder.mul(arguments[1], builder.extract_value(arrays[0].shape, 1))]
        )
        runs, count = (builder.extract_value(arrays[1].shape, axis) for axis in range(2))
        emit_products(builder, cpu_features(), pointers, runs, count, len(levels))

    return void(codes, int64, runs, sums, levels), generate
