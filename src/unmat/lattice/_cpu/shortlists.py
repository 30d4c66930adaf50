"""Each query's best rows so far, as a heap with the worst first. Ties go to the lower row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._runtime.cpu import jit

Array = NDArray[Any]


@jit
def _is_worse(merit: float, row: int, other_merit: float, other_row: int) -> bool:
    return merit < other_merit or (merit == other_merit and row > other_row)


@jit
def _replace_worst(merits: Array, rows: Array, count: int, merit: float, row: int) -> None:
    place = 0
    while 2 * place + 1 < count:
        child = 2 * place + 1
        if child + 1 < count and _is_worse(merits[child + 1], rows[child + 1], merits[child], rows[child]):
            child += 1
        if not _is_worse(merits[child], rows[child], merit, row):
            break
        merits[place], rows[place], place = merits[child], rows[child], child
    merits[place], rows[place] = merit, row


@jit
def offer(merits: Array, rows: Array, merit: float, row: int) -> None:
    """An empty place has the merit −∞ and the row −1."""
    if _is_worse(merits[0], rows[0], merit, row):
        _replace_worst(merits, rows, len(merits), merit, row)


@jit
def merge(merits: Array, rows: Array) -> None:
    """Leave the best of one query's heaps [parts, k] in the first of them, in order."""
    best, found = merits[0], rows[0]
    for part in range(1, len(merits)):
        for place in range(len(best)):
            offer(best, found, merits[part, place], rows[part, place])
    for count in np.arange(len(best) - 1, 0, -1):
        worst = best[0], found[0]
        _replace_worst(best, found, count, best[count], found[count])
        best[count], found[count] = worst
