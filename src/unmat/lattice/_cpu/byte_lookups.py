"""Lookups of 16 rows' codes at once, on processors that can permute bytes (AVX-512 VBMI).

A block's table is four vectors, and all its levels use it. So once the rows' 32-bit words are transposed,
two permutes and a blend look up 64 codes, and a dot product weighs their levels.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import void
from numba.core import cgutils
from numba.extending import intrinsic

from ..._runtime.simd import (
    BYTE,
    INT,
    LONG,
    array_of,
    call_intrinsic,
    concatenated,
    cpu_features,
    prefetch,
    shuffled,
    store,
    transposed,
)

ROWS = 16
_BYTES, _WORDS = ir.VectorType(BYTE, 64), ir.VectorType(INT, ROWS)
_RUN, _AHEAD = 8, 2  # blocks that are transposed together, and tiles that are asked for in advance


@functools.cache
def is_supported() -> bool:
    """Say whether ``look_up_tile`` does anything."""
    return {"+avx512vbmi", "+avx512vnni"} <= cpu_features()


def _read_run(builder: Any, starts: list[Any], words: int) -> list[Any]:
    """Return each of the words at those addresses, for all 16 rows."""
    kind, padded = ir.VectorType(INT, words), 1 << (words - 1).bit_length()
    parts = [builder.load(builder.bitcast(start, kind.as_pointer()), align=1) for start in starts]
    parts = [shuffled(builder, part, part, range(padded)) for part in parts]
    return transposed(builder, concatenated(builder, parts, padded))[:words]


def _look_up(builder: Any, codes: Any, table: Any) -> Any:
    quarters = [builder.load(builder.gep(table, [LONG(k)]), align=1) for k in range(4)]
    low, high = (
        call_intrinsic(builder, "x86.avx512.vpermi2var.qi.512", _BYTES, quarters[k], codes, quarters[k + 1])
        for k in (0, 2)
    )
    return builder.select(builder.icmp_signed("<", codes, _BYTES(None)), high, low)


def _emit_tile(builder: Any, codes: Any, row_bytes: Any, tables: Any, bits: int) -> Any:
    totals = [cgutils.alloca_once(builder, _WORDS) for _ in range(4)]  # to hide the latency
    for total in totals:
        builder.store(_WORDS(None), total)
    coming = builder.gep(codes, [builder.mul(row_bytes, LONG(_AHEAD * ROWS))])
    with cgutils.for_range(builder, builder.udiv(row_bytes, LONG(_RUN * bits))) as run:
        first = builder.mul(run.index, LONG(_RUN * bits))
        for line in range(2 * bits):
            ahead = builder.gep(coming, [builder.add(builder.mul(first, LONG(ROWS)), LONG(64 * line))])
            prefetch(builder, ahead)
        places = (builder.add(first, builder.mul(row_bytes, LONG(row))) for row in range(ROWS))
        columns = _read_run(builder, [builder.gep(codes, [place]) for place in places], 2 * bits)
        for word, column in enumerate(columns):
            owners = [divmod(at, bits) for at in range(4 * word, 4 * word + 4)]  # blocks and levels
            for block in sorted({block for block, _ in owners}):
                number = builder.add(builder.mul(run.index, LONG(_RUN)), LONG(block))
                table = builder.gep(tables, [builder.mul(number, LONG(4))])
                found = builder.bitcast(_look_up(builder, builder.bitcast(column, _BYTES), table), _WORDS)
                weights = sum(1 << 8 * k + level for k, (owner, level) in enumerate(owners) if owner == block)
                operands = builder.load(totals[block % 4]), _WORDS([weights] * ROWS), found
                added = call_intrinsic(builder, "x86.avx512.vpdpbusd.512", _WORDS, *operands)
                builder.store(added, totals[block % 4])
    return functools.reduce(builder.add, map(builder.load, totals))


@intrinsic
def look_up_tile(typing: Any, codes: Any, top: Any, table: Any, sums: Any, place: Any, levels: Any) -> Any:
    """Write int32 ``sums`` from a place on: Σ 2ᵐ table[256 × block + codeₘ] for 16 rows from ``top`` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if not is_supported():
            return
        of_codes, of_table, of_sums = (array_of(context, builder, signature, arguments, k) for k in (0, 2, 3))
        row_bytes, tables = (
            builder.extract_value(of_codes.shape, 1),
            builder.bitcast(of_table.data, _BYTES.as_pointer()),
        )
        first = builder.gep(of_codes.data, [builder.mul(arguments[1], row_bytes)])
        store(builder, _emit_tile(builder, first, row_bytes, tables, len(levels)), of_sums.data, arguments[4])

    return void(codes, top, table, sums, place, levels), generate
