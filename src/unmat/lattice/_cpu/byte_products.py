"""Exact products of decoded rows' bytes with columns of signed ones, by the CPU's own instruction."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import void
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from ..._runtime import cdiv
from ..._runtime.cpu import jit
from ..._runtime.simd import (
    BYTE,
    INT,
    LONG,
    SHORT,
    aligned_bytes,
    array_of,
    call_intrinsic,
    cpu_features,
    shuffled,
    splat,
)

Array = NDArray[Any]

COLUMNS, ROWS = 16, 8

# Takes a vector of sums and two terms. A term has four bytes from 0 to 63 for each sum, and four signed ones.
Terms = list[tuple[Any, Any]]
Adder = Callable[[Any, Terms], Any]


def adder_for(builder: Any, features: set[str]) -> tuple[int, Adder]:
    """Return the number of sums in a vector, and the way to add to them on a CPU with these features."""
    shorts = ir.VectorType(SHORT, 16)  # Four of the products fit in one.

    def bytes_of(term: tuple[Any, Any]) -> list[Any]:
        return [builder.bitcast(vector, ir.VectorType(BYTE, 4 * vector.type.count)) for vector in term]

    def by_vnni(sums: Any, terms: Terms) -> Any:
        for term in terms:
            name = f"x86.avx512.vpdpbusd.{32 * sums.type.count}"
            sums = call_intrinsic(builder, name, sums.type, sums, *term)
        return sums

    def by_avx2(sums: Any, terms: Terms) -> Any:
        pairs = (call_intrinsic(builder, "x86.avx2.pmadd.ub.sw", shorts, *bytes_of(term)) for term in terms)
        fours = builder.add(*pairs)
        return builder.add(
            sums, call_intrinsic(builder, "x86.avx2.pmadd.wd", sums.type, fours, shorts([1] * 16))
        )

    def by_neon(sums: Any, terms: Terms) -> Any:
        for term in terms:
            sums = call_intrinsic(builder, "aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *bytes_of(term))
        return sums

    def by_any(sums: Any, terms: Terms) -> Any:
        for term in terms:
            products = builder.mul(*(builder.sext(vector, shorts) for vector in bytes_of(term)))
            parts = (shuffled(builder, products, products, range(k, 16, 4)) for k in range(4))
            sums = builder.add(sums, builder.sext(functools.reduce(builder.add, parts), sums.type))
        return sums

    ways = {
        "+avx512vnni": (16, by_vnni),
        "+avxvnni": (8, by_vnni),
        "+avx2": (8, by_avx2),
        "+dotprod": (4, by_neon),
    }
    return next((way for feature, way in ways.items() if feature in features), (4, by_any))


def emit_tile(builder: Any, features: set[str], pointers: list[Any], words: Any, stride: Any) -> None:
    """Emit the code of ``_multiply_tile`` for these pointers to 32-bit words."""
    (rows, columns, sums), (lanes, add) = pointers, adder_for(builder, features)
    vector, across = ir.VectorType(INT, lanes), COLUMNS // lanes
    down = ROWS // across  # 8 vectors of sums fit in any CPU's registers, and hide the latency.

    def at(pointer: Any, line: Any, length: Any, place: Any, kind: Any) -> Any:
        address = builder.gep(pointer, [builder.add(builder.mul(line, length), place)])
        return builder.bitcast(address, kind.as_pointer())

    for top in range(0, ROWS, down):
        totals = [[cgutils.alloca_once(builder, vector) for _ in range(across)] for _ in range(down)]
        for total in (total for of_row in totals for total in of_row):
            builder.store(vector(None), total)
        with cgutils.for_range_slice(builder, LONG(0), words, LONG(2)) as (first, _):
            pair = first, builder.add(first, LONG(1))
            places = (
                [at(columns, word, LONG(COLUMNS), LONG(lanes * k), vector) for word in pair]
                for k in range(across)
            )
            parts = [[builder.load(place, align=1) for place in both] for both in places]
            for row, of_row in enumerate(totals, top):
                own = (builder.load(at(rows, LONG(row), words, word, INT), align=1) for word in pair)
                repeated = [splat(builder, word, lanes) for word in own]
                for total, both in zip(of_row, parts, strict=True):
                    builder.store(add(builder.load(total), list(zip(repeated, both, strict=True))), total)
        for row, of_row in enumerate(totals, top):
            for k, total in enumerate(of_row):
                builder.store(
                    builder.load(total), at(sums, LONG(row), stride, LONG(lanes * k), vector), align=1
                )


@intrinsic
def _multiply_tile(typing: Any, rows: Any, columns: Any, sums: Any, top: Any, group: Any) -> Any:
    """Write the sums of ``ROWS`` rows from ``top`` on with that group of columns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        arrays = [array_of(context, builder, signature, arguments, k) for k in range(3)]
        words, stride = (builder.extract_value(array.shape, 1) for array in arrays[1:])
        first_row, first_column = arguments[3], builder.mul(arguments[4], LONG(COLUMNS))
        starts = (
            builder.mul(first_row, words),
            builder.mul(first_column, words),
            builder.add(builder.mul(first_row, stride), first_column),
        )
        pointers = [
            builder.gep(builder.bitcast(array.data, INT.as_pointer()), [start])
            for array, start in zip(arrays, starts, strict=True)
        ]
        emit_tile(builder, cpu_features(), pointers, words, stride)

    return void(rows, columns, sums, top, group), generate


@jit
def in_groups(columns: Array) -> Array:
    """Lay contiguous int8 ``columns`` [count, 4 × words] out for ``multiply_bytes``."""
    words, groups = columns.view(np.int32), cdiv(len(columns), COLUMNS)
    laid = (
        aligned_bytes(groups * COLUMNS * columns.shape[1])
        .view(np.int32)
        .reshape(groups, words.shape[1], COLUMNS)
    )
    for column in range(groups * COLUMNS):
        group, lane = np.uint64(column // COLUMNS), np.uint64(column % COLUMNS)
        for word in range(np.uint64(words.shape[1])):
            laid[group, word, lane] = words[np.uint64(column), word] if column < len(columns) else 0
    return laid.view(np.int8).reshape(groups, words.shape[1], COLUMNS, 4)


@jit
def multiply_bytes(rows: Array, count: int, columns: Array, sums: Array) -> None:
    """Write ``sums`` [rows, 16 × groups] for the first ``count`` of ``rows`` [a multiple of 8, 4 × words].

    ``columns`` is [groups, words, 16, 4]. All three are contiguous, and the count of words is even.
    """
    for group in range(len(columns)):
        for top in range(0, count, ROWS):
            _multiply_tile(rows, columns, sums, top, group)


@functools.cache
def bytes_beat_floats() -> bool:
    """Say whether the processor multiplies bytes so well that two of them cost less than a float."""
    features = cpu_features()
    if "+avx512f" in features:  # Its floats come in longer vectors than AVX2's bytes.
        return "+avx512vnni" in features
    return not features.isdisjoint({"+avx2", "+dotprod"})
