"""The table's loops, compiled by Numba. ``words`` is the slots as one vector.

A slot is known by the position of its key there, and its payload is two words on. Each loop asks
for the memory of a later turn first, so that several cache misses are under way at once.
"""

import math
from typing import Any

import numpy as np
from numba import types, uint64
from numba.extending import intrinsic
from numpy.typing import NDArray

from ..._runtime.cpu import jit
from ..._runtime.simd import array_of, prefetch
from .._header import BATCHES, CAPACITY, NEW_KEYS, SIZES, STORED, STRIDES, UPDATES
from .._store import ACCEPTED, BAD_INDEX, MIN, NO_ROOM, SUM

# Numba's cache keeps these numbers, and is renewed only when this file changes.
assert (CAPACITY, STORED, UPDATES, NEW_KEYS, BATCHES, SIZES, STRIDES) == (4, 5, 6, 7, 8, 16, 24)
assert (ACCEPTED, BAD_INDEX, NO_ROOM, SUM, MIN) == (1, 2, 3, 0, 1)

Words = NDArray[np.int64]
Numbers = NDArray[Any]

_AHEAD = 16
_STRETCH = 1024  # keys, which stay in the nearest cache while each dimension is added


@intrinsic
def _prefetch(context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        prefetch(
            builder, builder.gep(array_of(context, builder, signature, arguments, 0).data, [arguments[1]])
        )
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


@jit
def _scrambled(key: int) -> Any:
    x = uint64(key)
    x = (x ^ x >> uint64(30)) * uint64(0xBF58476D1CE4E5B9)
    return (x ^ x >> uint64(27)) * uint64(0x94D049BB133111EB)


@jit
def _bucket(words: Words, hashed: Any) -> int:
    """Return the first word of the bucket at this fraction of the table."""
    buckets, half = uint64(len(words) >> 3), uint64(32)
    low = (hashed & uint64(0xFFFFFFFF)) * buckets >> half
    return 8 * int(np.int64((hashed >> half) * buckets + low >> half))


@jit
def _probe(words: Words, key: int) -> int:
    """Return the key's slot, or else the free one that it would take."""
    hashed = _scrambled(key)
    while True:
        first = _bucket(words, hashed)
        # Counting the slots to pass over has no branch to mispredict.
        passed, passing = 0, True
        for offset in (0, 1, 4, 5):
            there = words[uint64(first + offset)]
            passing &= (there != key) & (there != 0)
            passed += passing
        if passed < 4:
            return first + passed + (passed & 2)
        hashed = hashed * uint64(6364136223846793005) + uint64(1442695040888963407)


@jit
def _probe_in_turn(words: Words, keys: Words, turn: int) -> int:
    if turn + _AHEAD < len(keys):
        _prefetch(words, _bucket(words, _scrambled(keys[turn + _AHEAD])))
    return _probe(words, keys[turn])


@jit
def _keys_of(header: Words, indices: Words) -> tuple[Words, bool]:
    """Return the keys, with 0 for an index outside the shape, and whether all were inside."""
    keys, inside = np.ones(indices.shape[1], np.int64), True
    for first in range(0, len(keys), _STRETCH):
        stretch = keys[first : first + _STRETCH]
        for d in range(len(indices)):
            size, stride, row = header[SIZES + d], header[STRIDES + d], indices[d, first : first + _STRETCH]
            for update in range(len(stretch)):
                good = (row[update] >= 0) & (row[update] < size) & (stretch[update] != 0)
                stretch[update] = stretch[update] + row[update] * stride if good else 0
                inside &= good
    return keys, inside


@jit
def _entry(words: Words, slot: int, step: int, has_rows: bool) -> int:
    """Return where a slot's entry starts among the numbers, at ``step`` to a row or to a word."""
    return step * (words[slot + 2] if has_rows else slot + 2)


@jit
def _place(words: Words, keys: Words, stored: int, room: int, has_rows: bool) -> int:
    """Replace each key by its slot, complemented if it is new, and return how many are.

    If that would be more than ``room``, free the new slots again and return −1.
    """
    created = 0
    for update in range(len(keys)):
        slot = _probe_in_turn(words, keys, update)
        if words[slot]:
            keys[update] = slot
        elif created < room:
            words[slot], keys[update] = keys[update], ~slot
            if has_rows:
                words[slot + 2] = stored + created
            created += 1
        else:
            for taken in keys[:update]:
                if taken < 0:
                    words[~taken] = words[~taken + 2] = 0
            return -1
    return created


@jit
def _locate(words: Words, slots: Words, step: int, has_rows: bool) -> None:
    """Replace what ``_place`` left by the starts of the entries, still complemented where new."""
    for update in range(len(slots)):
        slot = slots[update]
        start = _entry(words, ~slot if slot < 0 else slot, step, has_rows)
        slots[update] = ~start if slot < 0 else start


@jit
def _extreme(reduce: int, held: Any, x: Any) -> Any:
    """NaN wins and −0 is less than +0, as on the GPU."""
    if held != held or x != x:
        return x if held == held else held
    less = x < held if x != held else math.copysign(1, x) < 0
    return x if less == (reduce == MIN) else held


@jit
def _apply(numbers: Numbers, starts: Words, values: Numbers, reduce: int) -> None:
    """Combine ``values`` [U, width] into their entries, one by one."""
    width = values.shape[1]
    for update in range(len(starts)):
        later = starts[min(update + _AHEAD, len(starts) - 1)]
        _prefetch(numbers, max(later, ~later))
        start = uint64(max(starts[update], ~starts[update]))
        if starts[update] < 0:
            for column in range(width):
                numbers[start + uint64(column)] = 0 if reduce == SUM else values[update, column]
        if reduce == SUM:
            for column in range(width):
                numbers[start + uint64(column)] += values[update, column]
        else:
            for column in range(width):
                at = start + uint64(column)
                numbers[at] = _extreme(reduce, numbers[at], values[update, column])


@jit
def _raise_to(numbers: Numbers, starts: Words, width: int, floor: Any) -> None:
    """Clamp the entries from below."""
    for marked in starts:
        start = max(marked, ~marked)
        for at in range(start, start + width):
            if numbers[at] < floor:
                numbers[at] = floor


@jit
def add(
    header: Words,
    words: Words,
    numbers: Numbers,
    step: int,
    has_rows: bool,
    indices: Words,
    values: Numbers,
    reduce: int,
    clamps: bool,
    floor: Any,
) -> int:
    """Apply a batch or reject it. It is one call, so that no interrupt can leave it half done."""
    places, inside = _keys_of(header, indices)
    if not inside:
        return BAD_INDEX
    created = _place(words, places, header[STORED], header[CAPACITY] - header[STORED], has_rows)
    if created < 0:
        return NO_ROOM
    _locate(words, places, step, has_rows)
    _apply(numbers, places, values, reduce)
    if clamps:
        _raise_to(numbers, places, values.shape[1], floor)
    header[STORED] += created
    header[NEW_KEYS] += created
    header[UPDATES] += len(places)
    header[BATCHES] += 1
    return ACCEPTED


@jit
def look_up(
    header: Words, words: Words, numbers: Numbers, step: int, has_rows: bool, indices: Words, found: Numbers
) -> bool:
    """Copy each entry to ``found`` [U, width], or zeros. Returns whether all indices were inside."""
    keys, inside = _keys_of(header, indices)
    for query in range(len(keys)):
        slot = _probe_in_turn(words, keys, query)
        start = _entry(words, slot, step, has_rows)
        for column in range(found.shape[1]):
            found[query, column] = numbers[start + column] if words[slot] else 0
    return inside


@jit
def list_entries(
    words: Words, numbers: Numbers, step: int, has_rows: bool, keys: Words, values: Numbers
) -> None:
    """Write every key to ``keys``, counting from 0, beside its number or at the index of its row."""
    listed = 0
    for sector in range(0, len(words), 4):
        for slot in (sector, sector + 1):
            if words[slot] and has_rows:
                keys[words[slot + 2]] = words[slot] - 1
            elif words[slot]:
                keys[listed], values[listed, 0] = words[slot] - 1, numbers[step * (slot + 2)]
                listed += 1


@jit
def fill(words: Words, numbers: Numbers, step: int, has_rows: bool, keys: Words, values: Numbers) -> None:
    """Put such a list into empty slots."""
    places = keys + 1
    _place(words, places, 0, len(keys), has_rows)
    if not has_rows:
        for entry in range(len(keys)):
            numbers[step * (~places[entry] + 2)] = values[entry, 0]
