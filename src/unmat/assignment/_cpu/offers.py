"""A row's offers, which are its costs plus the columns' prices, in the CPU's vectors."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float64, int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from ..._core._cpu.distances import Array
from ..._runtime.cpu import jit
from ..._runtime.simd import (
    INT,
    LONG,
    aligned_bytes,
    array_of,
    call_intrinsic,
    cpu_features,
    load,
    shuffled,
    splat,
)

_DOUBLE = ir.DoubleType()


@intrinsic
def lesser(typing: Any, a: Any, b: Any) -> Any:
    """Return the least of two floats that are not NaN. Unlike ``min``, a loop of these vectorises."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call_intrinsic(builder, "minnum.f64", _DOUBLE, *arguments, fastmath=("nnan", "nsz"))

    return float64(float64, float64), generate


@jit
def checked_cost(stored: float, factor: float, magnitude: float) -> float:
    """Return the scaled cost, or -inf for an invalid entry."""
    scaled, invalid = stored * factor, -np.inf * magnitude  # A constant would stop loops from vectorising.
    return scaled if abs(scaled) <= magnitude else invalid


def _least(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _merged(builder: Any, one: list[Any], other: list[Any]) -> list[Any]:
    """Join two sets of lanes, each with its best offer, its second best, and the best one's column."""
    is_better, is_worse = (builder.fcmp_ordered(order, other[0], one[0]) for order in "<>")
    loser = builder.select(is_worse, other[0], one[0])
    second = one[1] if other[1] is None else _least(builder, other[1], one[1])
    best, column = (builder.select(is_better, other[k], one[k]) for k in (0, 2))
    return [best, _least(builder, loser, second), column]


def _emit_best_offers(builder: Any, costs: Any, prices: Any, width: Any, scaling: list[Any]) -> list[Any]:
    lanes = 16 if "+avx512f" in cpu_features() else 8  # as many as stay in registers
    doubles, stored = (ir.VectorType(kind, lanes) for kind in (_DOUBLE, costs.type.pointee))
    factor, limit, magnitude = (splat(builder, number, lanes) for number in scaling)
    none, invalid = (doubles([sign * np.inf] * lanes) for sign in (1, -1))
    numbers = ir.VectorType(LONG, lanes)(list(range(lanes)))
    kept = [cgutils.alloca_once_value(builder, first) for first in (none, none, numbers.type(None))]

    def take(first: Any, cost: Any) -> None:
        scaled, price = (
            builder.fmul(builder.fpext(cost, doubles), factor),
            load(builder, doubles, prices, first),
        )
        size = call_intrinsic(builder, f"fabs.v{lanes}f64", doubles, scaled)
        is_valid = builder.fcmp_ordered("<=", size, magnitude)
        offer = builder.select(is_valid, builder.fadd(_least(builder, scaled, limit), price), invalid)
        found = _merged(builder, list(map(builder.load, kept)), [offer, None, splat(builder, first, lanes)])
        for value, place in zip(found, kept, strict=True):
            builder.store(value, place)

    whole = builder.and_(width, LONG(-lanes))
    with cgutils.for_range_slice(builder, LONG(0), whole, LONG(lanes)) as (first, _):
        take(first, load(builder, stored, costs, first))
    mask = builder.icmp_signed("<", numbers, splat(builder, builder.sub(width, whole), lanes))
    rest = builder.bitcast(builder.gep(costs, [whole]), stored.as_pointer())
    name = f"masked.load.v{lanes}{stored.element.intrinsic_name}.p0"
    take(whole, call_intrinsic(builder, name, stored, rest, INT(1), mask, stored(None)))

    found = list(map(builder.load, kept))
    found[2] = builder.add(found[2], numbers)
    while half := found[0].type.count // 2:
        low, high = ([shuffled(builder, part, part, range(k, k + half)) for part in found] for k in (0, half))
        found = _merged(builder, low, high)
    return [builder.extract_element(part, INT(0)) for part in found]


@jit
def padded(values: Array) -> Array:
    """Return a copy that starts a cache line, and that +inf extends to the next multiple of 64."""
    copy = aligned_bytes(8 * ((len(values) | 63) + 1)).view(np.float64)
    for j in range(len(copy)):
        copy[j] = np.inf
    for j in range(len(values)):
        copy[j] = values[j]
    return copy


@intrinsic
def best_offers(
    typing: Any, stored: Any, row: Any, prices: Any, factor: Any, limit: Any, magnitude: Any
) -> Any:
    """Return a row's least ``min(checked_cost, limit) + price``, the next least, and the first's column.

    ``stored`` is contiguous, and ``prices`` are ``padded``.
    """
    result = types.Tuple((float64, float64, int64))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        of_stored, of_prices = (array_of(context, builder, signature, arguments, k) for k in (0, 2))
        width = builder.extract_value(of_stored.shape, 1)
        costs = builder.gep(of_stored.data, [builder.mul(arguments[1], width)])
        found = _emit_best_offers(builder, costs, of_prices.data, width, arguments[3:])
        return context.make_tuple(builder, result, found)

    return result(stored, int64, prices, float64, float64, float64), generate


@intrinsic
def at_most(typing: Any, values: Any, first: Any, bound: Any) -> Any:
    """Return a bit for each of the 64 values from ``first`` on, set if it is no more than ``bound``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = array_of(context, builder, signature, arguments, 0).data
        some = load(builder, ir.VectorType(_DOUBLE, 64), data, arguments[1])
        return builder.bitcast(builder.fcmp_ordered("<=", some, splat(builder, arguments[2], 64)), LONG)

    return int64(values, int64, float64), generate
