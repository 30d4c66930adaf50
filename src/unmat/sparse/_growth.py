"""When a store is rebuilt, and how large. Growth leaves a capacity of at most twice the entries held."""

from collections.abc import Callable

import torch

from ._keys import KeyLayout, count_cells
from ._store import MAX_CAPACITY, NO_ROOM, Store
from ._values import Number, exceeding


def _is_out_of_memory(error: Exception) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "allocate memory" in str(error)


def with_headroom(entries: int) -> int:
    """Return the capacity at which these entries fill half the slots."""
    return min(entries + entries // 2, MAX_CAPACITY)


class Rebuilder:
    """Makes a store's O(N) changes, and counts them."""

    def __init__(self, store: Store) -> None:
        self.store, self.count = store, 0
        self.promised = store.capacity  # what has been asked for, which pruning must not take away

    def _grow(self, least: int, wanted: int) -> None:
        """Take ``wanted`` if memory allows, or else less, down to ``least``."""
        keys, values = self.store.entries()
        capacity = min(max(wanted, least), MAX_CAPACITY)
        while True:
            try:
                self.store.rebuild(keys, values, self.store.layout, capacity)
                self.count += 1
                return
            except (RuntimeError, MemoryError) as error:
                if capacity <= least or not _is_out_of_memory(error):
                    raise
            capacity = least + (capacity - least) // 2 if capacity > least + least // 16 else least

    def make_room(self, extra: int) -> None:
        """Grow before a batch of ``extra`` updates is tried. Unlike ``reserve``, it promises nothing."""
        most = min(self.store.counters().stored + extra, count_cells(self.store.layout.shape), MAX_CAPACITY)
        if most > self.store.capacity:
            self._grow(most, with_headroom(most))

    def reserve(self, extra: int) -> None:
        """Make room for ``extra`` more entries."""
        needed = self.store.counters().stored + extra
        if needed > MAX_CAPACITY:
            raise ValueError(
                f"An accumulator holds up to {MAX_CAPACITY:,} entries; this would be {needed:,}."
            )
        if needed > self.store.capacity:
            self._grow(needed, self.store.capacity * 5 // 4)  # so that many small calls are cheap
        self.promised = max(self.promised, needed)

    def retry(self, try_add: Callable[[], int], length: int) -> int:
        """Grow until a batch of ``length`` updates, which found no room, does. Returns its verdict."""
        store, verdict, before = self.store, NO_ROOM, self.store.capacity
        # How many of its keys are new is not known, so allow for all of them and give back the excess.
        most = min(store.counters().stored + length, count_cells(store.layout.shape))
        try:
            while verdict == NO_ROOM:
                if store.capacity == MAX_CAPACITY:
                    raise ValueError(
                        f"An accumulator holds up to {MAX_CAPACITY:,} entries; this batch passes that."
                    )
                least = min(store.capacity + store.capacity // 16 + 1, MAX_CAPACITY)
                self._grow(least, max(2 * store.capacity, with_headroom(most)))
                verdict = try_add()
        finally:
            self._trim(before if verdict == NO_ROOM else 2 * before)
        return verdict

    def _trim(self, least: int) -> None:
        stored = self.store.counters().stored
        if self.store.capacity <= max(least, 2 * stored):
            return
        try:
            capacity = max(least, with_headroom(stored))
            self.store.rebuild(*self.store.entries(), self.store.layout, capacity)
            self.count += 1
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):  # A table that is too large still works.
                raise

    def resize(self, layout: KeyLayout) -> None:
        """Take a larger shape, with new keys if it has outgrown the old ones' headroom."""
        store = self.store
        if layout.radices == store.layout.radices:
            store.relabel(layout)
            return
        keys, values = store.entries()
        keys = store.layout.translate(keys, layout)
        store.rebuild(keys, values, layout, store.capacity)
        self.count += 1

    def prune(self, threshold: Number) -> None:
        """Drop the entries that do not exceed ``threshold``, and give back their memory."""
        keys, values = self.store.entries()
        kept = exceeding(values, threshold).nonzero().squeeze(1)
        if len(kept) < len(keys):
            keys, values = keys[kept], values[kept]
            capacity = min(self.store.capacity, max(self.promised, 2 * len(keys)))
            self.store.rebuild(keys, values, self.store.layout, capacity)
            self.count += 1
