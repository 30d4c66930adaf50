"""What Numba intrinsics share to emit LLVM's vectors. Like ``cpu``, import it only when such a path runs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numpy.typing import NDArray

from .cpu import jit

BYTE, SHORT, INT, LONG = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def cpu_features() -> set[str]:
    """Return those that Numba compiles for, by which it also keys its cache."""
    return set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))


@jit
def aligned_bytes(count: int) -> NDArray[np.uint8]:
    """Return fresh memory that starts a cache line, so that no vector in it straddles two."""
    room = np.empty(count + 64, np.uint8)
    return room[-np.int64(room.ctypes.data) & 63 :][:count]


def array_of(context: Any, builder: Any, signature: Any, arguments: Any, place: int) -> Any:
    """Return the fields of the array that is an intrinsic's argument at that place."""
    return context.make_array(signature.args[place])(context, builder, arguments[place])


def align_stack(builder: Any) -> None:
    """Start the function's frame on a cache line. LLVM would spill vectors across two, in some processes."""
    anchor = cgutils.alloca_once(builder, BYTE)
    anchor.align = 64
    builder.asm(ir.FunctionType(ir.VoidType(), [anchor.type]), "", "r", [anchor], side_effect=True)


def call_intrinsic(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    """Emit a call of one of LLVM's."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, arguments, **options)


def prefetch(builder: Any, address: Any, locality: int = 3) -> None:
    """Ask for data that will be read. A locality of 3 brings it into every cache, and 2 spares the first."""
    address = builder.bitcast(address, BYTE.as_pointer())
    call_intrinsic(builder, "prefetch.p0", ir.VoidType(), address, INT(0), INT(locality), INT(1))


def load(builder: Any, kind: Any, pointer: Any, place: Any) -> Any:
    """Read a value of that kind, aligned or not. ``place`` counts the pointer's own elements."""
    return builder.load(builder.bitcast(builder.gep(pointer, [place]), kind.as_pointer()), align=1)


def store(builder: Any, value: Any, pointer: Any, place: Any) -> None:
    """Write a value where ``load`` would read it."""
    builder.store(value, builder.bitcast(builder.gep(pointer, [place]), value.type.as_pointer()), align=1)


def shuffled(builder: Any, first: Any, second: Any, places: Iterable[int]) -> Any:
    """Return the elements at those places of two vectors that are laid end to end."""
    places = list(places)
    return builder.shuffle_vector(first, second, ir.VectorType(INT, len(places))(places))


def concatenated(builder: Any, vectors: list[Any], count: int = 1) -> list[Any]:
    """Join neighbours until ``count`` vectors are left. Both numbers are powers of two."""
    while len(vectors) > count:
        pairs, length = zip(vectors[::2], vectors[1::2], strict=True), 2 * vectors[0].type.count
        vectors = [shuffled(builder, *pair, range(length)) for pair in pairs]
    return vectors


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    """Return a vector of its copies."""
    vector = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, INT(0))
    return shuffled(builder, vector, vector, [0] * lanes)


def transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """Return the columns of a matrix that lies row after row in as many vectors as it has columns."""
    if len(vectors) == 1:
        return vectors
    pairs, length = list(zip(vectors[::2], vectors[1::2], strict=True)), 2 * vectors[0].type.count
    even, odd = (
        transposed(builder, [shuffled(builder, *pair, range(first, length, 2)) for pair in pairs])
        for first in (0, 1)
    )
    return [column for both in zip(even, odd, strict=True) for column in both]
