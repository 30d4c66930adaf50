"""Products of a few vectors with the codes. The codebook's lookups are the ceiling, so no row is ever stored.

Numba has no type for a block's 8 numbers, so the inner loop is written in LLVM's portable vectors.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import void
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from ..._runtime.cpu import jit
from ..._runtime.simd import BYTE, LONG, array_of, call_intrinsic, prefetch

Array = NDArray[Any]

_MOST_SUMS = 8  # that fit in registers
_SIGNS = LONG(0x8080_8080_8080_8080)


def _reader(builder: Any, array: Any) -> Callable[[Any, Any], Any]:
    return lambda kind, at: builder.load(
        builder.gep(builder.bitcast(array.data, kind.as_pointer()), [at]), align=1
    )


def _weights(builder: Any, codes: Any, words: Any, block: Any, bits: int) -> Any:
    """Return a block's signed bytes. One read of all its codes is quicker, unless they are three."""
    first, of_codes, of_words = (
        builder.mul(block, LONG(bits)),
        _reader(builder, codes),
        _reader(builder, words),
    )
    whole, total = bits != 3 and builder.zext(of_codes(ir.IntType(8 * bits), block), LONG), LONG(0)
    for level in range(bits):
        if whole:
            code = builder.and_(builder.lshr(whole, LONG(8 * level)), LONG(255))
        else:
            code = builder.zext(of_codes(BYTE, builder.add(first, LONG(level))), LONG)
        total = builder.add(total, of_words(LONG, builder.add(code, LONG(256 * level))))
    return builder.bitcast(builder.xor(total, _SIGNS), ir.VectorType(BYTE, 8))


@intrinsic
def _add_tile(
    typing: Any, codes: Any, words: Any, x: Any, sums: Any, top: Any, levels: Any, group: Any
) -> Any:
    """Write ``sums`` [rows, vectors, 8] from row ``top`` on. The two tuples' lengths are constants."""
    bits, vectors, rows = len(levels), len(group), min(4, _MOST_SUMS // len(group))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        of_codes, of_words, of_x, of_sums = (
            array_of(context, builder, signature, arguments, k) for k in range(4)
        )
        eight = ir.VectorType(context.get_value_type(x.dtype), 8)
        height, row_bytes = cgutils.unpack_tuple(builder, of_codes.shape)
        blocks, last = builder.udiv(row_bytes, LONG(bits)), builder.sub(height, LONG(1))
        numbers = [builder.add(arguments[4], LONG(row)) for row in range(rows + 1)]
        starts = [
            builder.mul(builder.select(builder.icmp_signed("<", n, last), n, last), blocks) for n in numbers
        ]
        totals = [cgutils.alloca_once_value(builder, eight(None)) for _ in range(rows * vectors)]
        fused = f"fmuladd.v8f{x.dtype.bitwidth}"
        with cgutils.for_range(builder, blocks) as loop:
            coming = builder.mul(builder.add(starts[rows], builder.mul(loop.index, LONG(rows))), LONG(bits))
            prefetch(builder, builder.gep(of_codes.data, [coming]), locality=2)
            places = (builder.add(loop.index, builder.mul(blocks, LONG(vector))) for vector in range(vectors))
            xs = [_reader(builder, of_x)(eight, place) for place in places]
            for row in range(rows):
                block = builder.add(starts[row], loop.index)
                weights = builder.sitofp(_weights(builder, of_codes, of_words, block, bits), eight)
                for own, total in zip(xs, totals[row * vectors :], strict=False):
                    builder.store(
                        call_intrinsic(builder, fused, eight, weights, own, builder.load(total)), total
                    )
        for at, total in enumerate(totals):
            place = builder.gep(builder.bitcast(of_sums.data, eight.as_pointer()), [LONG(at)])
            builder.store(builder.load(total), place, align=1)

    return void(codes, words, x, sums, top, levels, group), generate


@jit
def normalise(x: Array, remainders: Array, units: Array, shifts: Array) -> None:
    """Bring each vector near 1 by a power of two, its unit. Its shift is its product with the remainders."""
    for vector in range(len(x)):
        own, shift = x[vector], 0.0
        exponent = min(max(math.frexp(np.float64(np.abs(own).max()))[1], -1000), 1000)
        units[vector], factor = 2.0**exponent, 2.0**-exponent
        for k in range(len(own)):
            own[k] *= factor
            shift += own[k] * remainders[k & 7]
        shifts[vector] = shift


@jit
def multiply(
    codes: Array,
    words: Array,
    scales: Array,
    x: Array,
    units: Array,
    shifts: Array,
    y: Array,
    levels: Any,
    group: Any,
    start: int,
    stop: int,
) -> None:
    """Take these fours of rows. x is padded to whole groups.

    ``words`` [levels, 256] add up to 128 more than a quarter of each weight, less its coordinate's remainder.
    """
    rows, end = min(4, _MOST_SUMS // len(group)), min(4 * stop, len(codes))
    sums = np.empty((rows, len(group), 8), x.dtype)
    for top in range(4 * start, end, rows):
        for first in range(0, len(y), len(group)):
            _add_tile(codes, words, x[first:], sums, top, levels, group)
            for row in range(min(rows, end - top)):
                for vector in range(first, min(first + len(group), len(y))):
                    total = shifts[vector]
                    for lane in range(8):
                        total += 4.0 * sums[row, vector - first, lane]
                    y[vector, top + row] = total * scales[top + row] * units[vector]
