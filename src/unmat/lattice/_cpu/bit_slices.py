"""Decodes without the table, whose lookups take up to a cycle each: a codeword is a circuit of its code.

Eight vectors of codes are transposed so that each holds one bit of them all, and a nibble a block's four
levels. One pass through the circuit then decodes them all, and each nibble that comes out is Σ 2ᵐ bitₘ.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import int64
from numba.core import cgutils
from numba.extending import intrinsic

from ..._runtime.simd import BYTE, LONG, SHORT, array_of, cpu_features, load, prefetch, shuffled, store

_LANE = 16  # bytes, within which x86 shuffles are cheap
_AHEAD = 2048  # bytes of codes
# The circuit costs the same at any rate, and beats the table if a vector's bytes times the bits reach this.
_LEAST_CODES = 96


def _zipped(builder: Any, a: Any, b: Any, size: int) -> list[Any]:
    """Interleave units of that many bytes: from the low halves of the lanes, and from their high halves."""
    count = a.type.count
    places = [
        lane + unit + source + byte
        for lane in range(0, count, _LANE)
        for unit in range(0, _LANE // 2, size)
        for source in (0, count)
        for byte in range(size)
    ]
    return [shuffled(builder, a, b, (place + half for place in places)) for half in (0, _LANE // 2)]


def _constant(like: Any, byte: int) -> Any:
    return like.type([byte] * like.type.count)


def _shifted(builder: Any, vector: Any, places: int) -> Any:
    """Shift to the left, or if negative to the right. Bits cross between bytes, and must be masked."""
    shorts = builder.bitcast(vector, ir.VectorType(SHORT, vector.type.count // 2))
    shift = builder.shl if places > 0 else builder.lshr
    return builder.bitcast(shift(shorts, _constant(shorts, abs(places))), vector.type)


def _levels(builder: Any, codes: Any, bits: int, size: int) -> list[Any]:
    """Read ``size`` blocks, and return each level's codes in the order that ``_blocks`` undoes."""
    lanes, quarter, kind = size // _LANE, size // 4, ir.VectorType(BYTE, size // 4 * bits)
    places = [
        bits * (2 * (pair * lanes + lane) + block) + level if level < bits else kind.count
        for lane in range(lanes)
        for level in range(4)
        for pair in range(2)
        for block in range(2)
    ]
    parts = (load(builder, kind, codes, LONG(part * quarter * bits)) for part in range(4))
    a, b, c, d = (shuffled(builder, part, kind(None), places) for part in parts)
    halves = zip(_zipped(builder, a, b, 4), _zipped(builder, c, d, 4), strict=True)
    return [level for pair in halves for level in _zipped(builder, *pair, 8)]


def _bit_planes(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transpose each byte's 8 bits with the 8 vectors."""
    vectors = list(vectors)
    for step, mask in ((1, 0x55), (2, 0x33), (4, 0x0F)):
        for low in (k for k in range(8) if not k & step):
            a, b = vectors[low], vectors[low + step]
            change = builder.and_(builder.xor(_shifted(builder, a, -step), b), _constant(a, mask))
            vectors[low], vectors[low + step] = (
                builder.xor(a, _shifted(builder, change, step)),
                builder.xor(b, change),
            )
    return vectors


def _codeword(builder: Any, b: list[Any]) -> list[tuple[Any, Any]]:
    """Return where each coordinate of c(b) + b₇ / 2 is 1, and where it is −1. The first's are 1 and 2.

    Apart from its halves, G b is ±1 where bits 1 to 6 start or end a run of ones. A codeword has those
    coordinates or the others, whichever are fewer or hold the first. The last has the coset's sign.
    """
    both, either, differ, unless = builder.and_, builder.or_, builder.xor, builder.not_

    def without(x: Any, y: Any) -> Any:
        return both(x, unless(y))

    def by_halves(x: Any, y: Any) -> Any:
        return either(both(b[7], x), without(y, b[7]))

    # Whether a run starts in each pair of bits
    low = either(b[1], b[2])
    middle, high = (either(without(b[k], b[k - 1]), without(b[k + 1], b[k])) for k in (3, 5))
    sign = differ(differ(b[0], low), differ(middle, high))
    three_runs = both(both(middle, high), low)
    two_or_more = either(both(middle, high), both(low, either(middle, high)))
    others = either(three_runs, without(two_or_more, b[1]))
    flip = by_halves(unless(differ(b[1], sign)), others)
    edges = [*(differ(b[k], b[k + 1]) for k in range(1, 6)), b[6], b[0].type(None)]
    unspent, found = without(sign, b[7]), []
    for edge in reversed(edges):
        is_set = differ(edge, flip)
        is_negative = both(is_set, unspent)
        found.append((differ(is_set, is_negative), is_negative))
        unspent = differ(unspent, is_negative)
    first = either(both(b[7], sign), without(differ(b[1], others), b[7]))
    return [(first, unspent), *reversed(found)]


def _digits(
    builder: Any, halves: Any, coordinates: list[tuple[Any, Any]], bits: int, nibble: int
) -> list[Any]:
    """Return each coordinate's Σ 2ᵐ digitₘ, for the blocks in the low nibbles or the high ones."""

    def doubled(plane: Any) -> Any:
        return builder.and_(_shifted(builder, plane, 1 - 4 * nibble), _constant(plane, 30))

    half = builder.and_(_shifted(builder, halves, -4 * nibble), _constant(halves, 15))
    zero, (ones, twos) = builder.sub(_constant(half, 2 * (2**bits - 1)), half), map(doubled, coordinates[0])
    rest = (builder.add(builder.sub(doubled(up), doubled(down)), zero) for up, down in coordinates[1:])
    return [functools.reduce(builder.add, (ones, twos, twos, half)), *rest]


def _blocks(builder: Any, coordinates: list[Any]) -> list[Any]:
    """Interleave 8 coordinates' vectors into whole blocks, in their stored order."""
    groups = [[vector] for vector in coordinates]
    for size in (1, 2, 4):
        groups = [
            [half for a, b in zip(*pair, strict=True) for half in _zipped(builder, a, b, size)]
            for pair in zip(groups[::2], groups[1::2], strict=True)
        ]
    return groups[0]


def emit_decoding(builder: Any, features: set[str], codes: Any, digits: Any, blocks: Any, bits: int) -> Any:
    """Emit the code of ``decode_most`` for these pointers to bytes."""
    size = 64 if "+avx512bw" in features else 32 if "+avx2" in features else _LANE
    if size * bits < _LEAST_CODES:
        return LONG(0)
    runs = builder.udiv(blocks, LONG(2 * size))
    with cgutils.for_range(builder, runs) as run:
        first = builder.mul(run.index, LONG(2 * size))
        source, target = (
            builder.gep(start, [builder.mul(first, LONG(width))])
            for start, width in ((codes, bits), (digits, 8))
        )
        for line in range(0, 2 * size * bits, 64):
            prefetch(builder, builder.gep(source, [LONG(_AHEAD + line)]))
        starts = (builder.gep(source, [LONG(nibble * size * bits)]) for nibble in range(2))
        planes = _bit_planes(
            builder, [level for start in starts for level in _levels(builder, start, bits, size)]
        )
        coordinates = _codeword(builder, planes)
        for nibble in range(2):
            for place, vector in enumerate(
                _blocks(builder, _digits(builder, planes[7], coordinates, bits, nibble))
            ):
                store(builder, vector, target, LONG((8 * nibble + place) * size))
    return builder.mul(runs, LONG(2 * size))


@intrinsic
def decode_most(typing: Any, codes: Any, packed: Any, levels: Any) -> Any:
    """Write the digits of all the blocks that fill whole vectors, and return their number.

    Both arrays are contiguous. ``packed`` has a uint64 for each block, and ``codes`` at least as many blocks.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, target = (array_of(context, builder, signature, arguments, k) for k in (0, 1))
        digits = builder.bitcast(target.data, BYTE.as_pointer())
        return emit_decoding(builder, cpu_features(), source.data, digits, target.nitems, len(levels))

    return int64(codes, packed, levels), generate
