"""The table on a CPU. A batch is applied by one thread, in the order given."""

import functools
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _header
from .._keys import first_outside
from .._store import ACCEPTED, BAD_INDEX, CLEAR, SCALE, SUM
from .._values import Number, rounded


def _loops() -> ModuleType:
    from . import loops  # Numba takes a while to import.

    return loops


class _Arrays(NamedTuple):
    """A table as the loops see it."""

    words: NDArray[np.int64]
    numbers: NDArray[Any]  # the rows, or the slots again
    step: int  # numbers to a row, or to a word
    has_rows: bool

    @classmethod
    def of(cls, slots: Tensor, rows: Tensor) -> "_Arrays":
        words, numbers, width = slots.numpy().reshape(-1), rows.numpy().reshape(-1), rows.shape[1]
        if width == 1:
            return cls(words, words.view(numbers.dtype), 8 // numbers.itemsize, False)
        return cls(words, numbers, width, True)


def _dense(tensor: Tensor, dtype: torch.dtype) -> NDArray[Any]:
    """One layout and dtype, so that the loops are compiled once."""
    return np.ascontiguousarray(tensor.to(dtype).numpy())


@functools.cache
def _compiled_add(dtype: np.dtype[Any]) -> Callable[..., int]:
    """Compile it on an empty batch, so that no update's time includes that."""
    words, numbers = np.zeros(_header.WORDS, np.int64), np.zeros((0, 1), dtype)
    indices = np.zeros((1, 0), np.int64)
    _loops().add(words, words, numbers.reshape(-1), 1, False, indices, numbers, SUM, False, dtype.type(0))
    return _loops().add


def _record_rejection(header: NDArray[np.int64], verdict: int, indices: Tensor) -> None:
    if verdict == BAD_INDEX and not header[_header.BAD_BATCHES]:
        shape = header[_header.SIZES :][: len(indices)].tolist()
        outside = first_outside(indices, shape)
        assert outside is not None
        header[_header.BAD_DIMENSION], header[_header.BAD_INDEX] = outside.dimension, outside.value
    header[_header.BAD_BATCHES if verdict == BAD_INDEX else _header.FULL_BATCHES] += 1


def add(
    header: Tensor,
    slots: Tensor,
    rows: Tensor,
    indices: Tensor,
    values: Tensor,
    reduce: int,
    floor: Number | None,
    ordered: bool,
    wait: bool,
) -> int:
    """Apply a batch or reject it. Without ``wait``, a rejection is recorded in the header."""
    length, width = indices.shape[1], rows.shape[1]
    if not length:
        return ACCEPTED
    fields, table = header.numpy(), _Arrays.of(slots, rows)
    batch = _dense(indices, torch.int64), _dense(values, rows.dtype).reshape(length, width)
    clamp = floor is not None, table.numbers.dtype.type(rounded(floor or 0, rows.dtype))
    run, started = _compiled_add(table.numbers.dtype), time.perf_counter_ns()
    verdict = run(fields, *table, *batch, reduce, *clamp)
    if verdict == ACCEPTED:
        fields[_header.NANOSECONDS] += time.perf_counter_ns() - started
    elif not wait:
        _record_rejection(fields, verdict, indices)
    return verdict


def lookup(header: Tensor, slots: Tensor, rows: Tensor, indices: Tensor, wait: bool) -> tuple[Tensor, bool]:
    """Return the entries, and whether there is a bad index or a rejection to report."""
    fields, found = header.numpy(), rows.new_empty(indices.shape[1], rows.shape[1])
    inside = _loops().look_up(fields, *_Arrays.of(slots, rows), _dense(indices, torch.int64), found.numpy())
    return found, bool(not inside or fields[_header.BAD_BATCHES] or fields[_header.FULL_BATCHES])


def rewrite(header: Tensor, slots: Tensor, rows: Tensor, action: int, first: Number, second: Number) -> None:
    if action == CLEAR:
        slots.zero_()
        header[_header.STORED] = 0
        return
    if rows.shape[1] == 1:  # Free slots change too, which is harmless: the loops set a new entry's start.
        numbers = slots.view(rows.dtype).view(2 * len(slots), 4, -1)[:, 2:, 0]
    else:
        numbers = rows[: int(header[_header.STORED])]
    if action == SCALE:
        numbers.mul_(rounded(first, rows.dtype))
    else:
        numbers.clamp_(rounded(first, rows.dtype), rounded(second, rows.dtype))


def list_entries(header: Tensor, slots: Tensor, rows: Tensor, keys: Tensor, values: Tensor) -> None:
    _loops().list_entries(*_Arrays.of(slots, rows), keys.numpy(), values.numpy())


def fill(header: Tensor, slots: Tensor, rows: Tensor, keys: Tensor, values: Tensor) -> None:
    _loops().fill(*_Arrays.of(slots, rows), keys.numpy(), values.numpy())
