"""Decodes without the table, whose lookups take up to a cycle each: a codeword is a circuit of its code.

Eight vectors of codes are transposed so that each holds one bit of them all, and a nibble a block's four
levels. One pass through the circuit then decodes them all, and each nibble that comes out is Σ 2ᵐ bitₘ.
"""

import functools
from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import int64
from numba.core import cgutils
from numba.extending import intrinsic

from ..._runtime.simd import (
    BYTE,
    LONG,
    SHORT,
    align_stack,
    array_of,
    call_intrinsic,
    cpu_features,
    load,
    prefetch,
    shuffled,
    store,
)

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


def _interleaved(builder: Any, vectors: list[Any], size: int) -> list[Any]:
    """Take a unit of that many bytes from each vector in turn, lane by lane."""
    groups = [[vector] for vector in vectors]
    while len(groups) > 1:
        groups = [
            [half for a, b in zip(*pair, strict=True) for half in _zipped(builder, a, b, size)]
            for pair in zip(groups[::2], groups[1::2], strict=True)
        ]
        size *= 2
    return groups[0]


def _in_each_lane(builder: Any, vector: Any, order: list[int]) -> Any:
    places = (lane + place for lane in range(0, vector.type.count, _LANE) for place in order)
    return shuffled(builder, vector, vector, places)


def _constant(like: Any, byte: int) -> Any:
    return like.type([byte] * like.type.count)


def _shifted(builder: Any, vector: Any, places: int) -> Any:
    """Shift to the left, or if negative to the right. Bits cross between bytes, and must be masked."""
    shorts = builder.bitcast(vector, ir.VectorType(SHORT, vector.type.count // 2))
    shift = builder.shl if places > 0 else builder.lshr
    return builder.bitcast(shift(shorts, _constant(shorts, abs(places))), vector.type)


def _affine(builder: Any, vector: Any, matrices: Any) -> Any:
    """Multiply each byte by its eight's matrix of bits, whose last byte gives the lowest (GFNI)."""
    name = f"x86.vgf2p8affineqb.{8 * vector.type.count}"
    return call_intrinsic(builder, name, vector.type, vector, matrices, BYTE(0))


def _planes_by_gfni(builder: Any, parts: list[list[Any]]) -> list[Any]:
    """Return what ``_planes`` does, but with each byte's bits reversed."""
    kind, words = parts[0][0].type, []
    identity = kind([1 << place % 8 for place in range(kind.count)])
    for low, high in zip(*parts, strict=True):
        for pairs in _zipped(builder, low, high, 4):
            planes = _affine(builder, identity, pairs)
            words.append(_in_each_lane(builder, planes, [k // 2 + k % 2 * 8 for k in range(_LANE)]))
    return _interleaved(builder, words, 2)


def _planes(builder: Any, parts: list[list[Any]]) -> list[Any]:
    """Return a vector for each bit of a code. A nibble has that bit of one block's four levels."""
    by_level = [k // 4 + k % 4 * 4 for k in range(_LANE)]
    vectors = [
        level
        for own in parts
        for level in _interleaved(builder, [_in_each_lane(builder, part, by_level) for part in own], 4)
    ]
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


def _nibble(builder: Any, plane: Any, nibble: int, shift: int) -> Any:
    places = shift - 4 * nibble
    return builder.and_(_shifted(builder, plane, places), _constant(plane, 15 << shift))


def _nibble_by_gfni(builder: Any, plane: Any, nibble: int, shift: int) -> Any:
    matrix = [0] * 8
    for level in range(4):
        matrix[7 - shift - level] = 128 >> 4 * nibble + level
    return _affine(builder, plane, plane.type(matrix * (plane.type.count // 8)))


def as_part(builder: Any, codes: Any, firsts: Iterable[int], bits: int) -> Any:
    """Return a lane for each four blocks, whose codes start at those places, with four levels to a block."""
    places = [
        first + block * bits + level if level < bits else codes.type.count
        for first in firsts
        for block in range(4)
        for level in range(4)
    ]
    return shuffled(builder, codes, codes.type(None), places)


def emit_digits(builder: Any, features: set[str], parts: list[list[Any]], bits: int) -> list[list[Any]]:
    """Decode two sets of four parts. Each set gives its 8 coordinates' vectors of Σ 2ᵐ digitₘ.

    A vector's bytes are in the order of lane, part and block.
    """
    align_stack(builder)
    to_planes, extract = (_planes_by_gfni, _nibble_by_gfni) if "+gfni" in features else (_planes, _nibble)
    planes, sets = to_planes(builder, parts), []
    coordinates = _codeword(builder, planes)
    for nibble in range(2):
        half = extract(builder, planes[7], nibble, 0)
        zero = builder.sub(_constant(half, 2 * (2**bits - 1)), half)
        (ones, twos), *signed = (
            [extract(builder, plane, nibble, 1) for plane in pair] for pair in coordinates
        )
        rest = (builder.add(builder.sub(up, down), zero) for up, down in signed)
        sets.append([functools.reduce(builder.add, (ones, twos, twos, half)), *rest])
    return sets


def _stored_part(builder: Any, codes: Any, part: int, size: int, bits: int) -> Any:
    """Read a quarter of ``size`` blocks, in the order that interleaving their coordinates undoes."""
    kind, lanes = ir.VectorType(BYTE, size // 4 * bits), size // _LANE
    given = load(builder, kind, codes, LONG(part * kind.count))
    pairs = (pair * lanes + lane for lane in range(lanes) for pair in range(2))
    ordered = shuffled(
        builder, given, given, (2 * bits * pair + k for pair in pairs for k in range(2 * bits))
    )
    return as_part(builder, ordered, range(0, kind.count, 4 * bits), bits)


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
        parts = [[_stored_part(builder, source, first + k, size, bits) for k in range(4)] for first in (0, 4)]
        for nibble, coordinates in enumerate(emit_digits(builder, features, parts, bits)):
            for place, vector in enumerate(_interleaved(builder, coordinates, 1)):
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
