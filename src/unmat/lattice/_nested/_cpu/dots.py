"""Products with nested-lattice codes, a block to each of the CPU's vectors, in float64."""

from typing import Any

from llvmlite import ir
from numba import float64, int64
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from ...._runtime.cpu import jit
from ...._runtime.simd import INT, LONG, array_of, call_intrinsic, load, splat

Array = NDArray[Any]

_DOUBLE = ir.DoubleType()


def _block(builder: Any, codes: Any, codebook: Any, factors: Any, q: Any, sides: int, levels: int) -> Any:
    """Return the values of the block whose codes are at that pointer: NaN if no encoder gives them."""
    *indices, retries = (builder.load(builder.gep(codes, [LONG(k)])) for k in range(levels + 1))
    kind, entries = ir.VectorType(codebook.data.type.pointee, sides), builder.extract_value(codebook.shape, 0)
    integers, is_known = ir.VectorType(INT, sides)(None), builder.icmp_signed(">=", retries, retries.type(0))
    for index in (builder.sext(own, LONG) for own in reversed(indices)):
        is_listed = builder.icmp_unsigned("<", index, entries)
        word = load(
            builder, kind, codebook.data, builder.mul(builder.select(is_listed, index, LONG(0)), LONG(sides))
        )
        integers = builder.add(
            builder.mul(integers, splat(builder, q, sides)), builder.sext(word, integers.type)
        )
        is_known = builder.and_(is_known, is_listed)
    place = call_intrinsic(
        builder, "smin.i64", LONG, builder.sext(retries, LONG), builder.sub(factors.nitems, LONG(2))
    )
    factor = load(
        builder, _DOUBLE, factors.data, builder.select(is_known, builder.add(place, LONG(1)), LONG(0))
    )
    return builder.fmul(
        builder.sitofp(integers, ir.VectorType(_DOUBLE, sides)), splat(builder, factor, sides)
    )


@intrinsic
def _product(
    typing: Any, queries: Any, codes: Any, codebook: Any, factors: Any, q: Any, query: Any, first: Any,
    blocks: Any, sides: Any, levels: Any,
) -> Any:  # fmt: skip
    """Return the inner product of the blocks from ``query`` on with the coded ones from ``first`` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right, words, units = (array_of(context, builder, signature, arguments, k) for k in range(4))
        base, of_query, of_codes, count = arguments[4:8]
        doubles, given = (ir.VectorType(kind, len(sides)) for kind in (_DOUBLE, left.data.type.pointee))
        sums = cgutils.alloca_once(builder, doubles)
        builder.store(doubles(None), sums)
        with cgutils.for_range(builder, count) as loop:
            own = builder.gep(
                right.data, [builder.mul(builder.add(of_codes, loop.index), LONG(len(levels) + 1))]
            )
            values = _block(builder, own, words, units, builder.trunc(base, INT), len(sides), len(levels))
            y = load(
                builder, given, left.data, builder.mul(builder.add(of_query, loop.index), LONG(len(sides)))
            )
            products = builder.fmul(values, builder.fpext(y, doubles))
            builder.store(builder.fadd(builder.load(sums), products), sums)
        name = f"vector.reduce.fadd.v{len(sides)}f64"
        return call_intrinsic(builder, name, _DOUBLE, _DOUBLE(0), builder.load(sums), fastmath=("reassoc",))

    return float64(queries, codes, codebook, factors, int64, int64, int64, int64, sides, levels), generate


@jit
def dot(
    queries: Array, codes: Array, codebook: Array, factors: Array, q: int, axes: Array, blocks: int,
    results: Array, sides: Any, levels: Any, start: int, stop: int,
) -> None:  # fmt: skip
    """Take a range of the pairs that the rows of ``axes`` describe. The operands are contiguous.

    ``sides`` and ``levels`` are tuples, to fix their lengths.
    """
    (rows, query_step, codes_step, result_step), pair = axes[2], start
    while pair < stop:
        outer, middle = divmod(pair // rows, axes[1, 0])
        query, first, result = outer * axes[0, 1:] + middle * axes[1, 1:] + pair % rows * axes[2, 1:]
        for _ in range(min(rows - pair % rows, stop - pair)):
            results[result] = _product(
                queries, codes, codebook, factors, q, query, first, blocks, sides, levels
            )
            pair += 1
            query, first, result = query + query_step, first + codes_step, result + result_step
