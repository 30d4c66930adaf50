"""``SparseAccumulator``."""

import math
import operator
import threading
from numbers import Integral
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._core.checks import Device, checked_device
from .._core.saving import FilePath
from .._runtime import Backend, check_backend, choose_implementation
from . import _arguments as arguments
from . import _files
from ._arguments import Shape
from ._growth import Rebuilder, with_headroom
from ._keys import KeyLayout
from ._locking import eager, queued, refuse_capture
from ._store import ACCEPTED, CLAMP, CLEAR, NO_ROOM, SCALE, Counters, Store
from ._table import HashTable
from ._values import HELD_AS, Number, extremes
from .reference import CooStore, coo_tensor

_Batch = tuple[Tensor, Tensor, int, Number | None, bool]

_STARTING_ENTRIES, _STARTING_NUMBERS = 1024, 1 << 20


class Stats(NamedTuple):
    """Totals over the batches that ``add`` has applied."""

    hit_rate: float
    """The share of updates that found their key, or 0 before any."""
    overflow_count: int
    """The updates that brought a new key. Its later updates in the same batch are hits."""
    rebuild_count: int
    """How often the table was built anew: to grow, to take new keys after ``resize``, or to prune."""
    mean_update_seconds: float
    """The time of a batch on the device, without Python and rebuilds."""


class SparseAccumulator:
    """A sparse tensor that takes a batch of updates in time that does not depend on how much it holds.

    It replaces ``torch.cat`` and ``coalesce`` in a loop. The entries live in a hash table, which
    grows by itself, and are sorted only on export.

    Args:
        shape: The sizes of 1 to 8 sparse dimensions, with fewer than 2⁶³ cells in all.
        dense_shape: The shape of each entry, such as ``(128,)`` for embedding rows.
        dtype: float32, float64, int32 or int64; or float16 or bfloat16, which are held in float32.
            Count in int64: in float32, adding 1 changes nothing from 2²⁴ on.
        device: PyTorch's default device if ``None``.
        capacity: How many entries it can hold before it first grows.
        deterministic: Give the bits of adding the updates one by one, in the order given. Otherwise a
            GPU sums floats in an order that varies from run to run.
        backend: ``"reference"`` is ``cat`` and ``coalesce``.

    Example:
        >>> counts = SparseAccumulator((3, 3), dtype=torch.int64)
        >>> counts.add(torch.tensor([[0, 2, 0], [1, 2, 1]]), torch.ones(3, dtype=torch.int64))
        >>> counts.to_coo().values()
        tensor([2, 1])
    """

    def __init__(
        self,
        shape: Shape,
        *,
        dense_shape: Shape = (),
        dtype: torch.dtype = torch.float32,
        device: Device = None,
        capacity: int | None = None,
        deterministic: bool = False,
        backend: Backend | None = None,
    ) -> None:
        self._dense_shape = arguments.checked_sizes("dense_shape", dense_shape)
        layout = KeyLayout.roomy(arguments.checked_shape(shape, self._dense_shape))
        arguments.check_dtype("dtype", dtype)
        check_backend(backend)
        self._device = checked_device(device)
        if self._device.type == "meta":
            raise ValueError("device must be one that holds data; got meta.")
        refuse_capture(self._device)
        width = math.prod(self._dense_shape)
        if capacity is None:
            capacity = max(1, min(_STARTING_ENTRIES, _STARTING_NUMBERS // max(width, 1)))
        capacity = arguments.checked_capacity("capacity", capacity)
        kind = CooStore if choose_implementation(backend, self._device) == "reference" else HashTable
        self._store: Store = kind(layout, width, HELD_AS[dtype], self._device, capacity)
        self._dimensions, self._dtype, self._deterministic = len(layout.shape), dtype, bool(deterministic)
        self._backend, self._rebuilder, self._lock = backend, Rebuilder(self._store), threading.RLock()

    @classmethod
    def from_coo(cls, tensor: Tensor, **options: Any) -> Self:
        """Start from a sparse COO tensor, coalesced or not. ``options`` are the constructor's."""
        return cls._from_entries(*arguments.checked_coo(tensor), options)

    @classmethod
    def _from_entries(cls, indices: Tensor, values: Tensor, shape: Shape, options: dict[str, Any]) -> Self:
        if options.get("dtype") is None:
            arguments.check_dtype("The values' dtype", values.dtype)
        settings: dict[str, Any] = {
            "dense_shape": values.shape[1:],
            "dtype": values.dtype,
            "device": values.device,
        }
        self = cls(shape, **settings | {name: value for name, value in options.items() if value is not None})
        self.add(indices.to(self._device), values.to(self._device, self._dtype))
        self._forget_stats()
        return self

    def _forget_stats(self) -> None:
        self._store.set_counters(Counters(stored=self.nnz))
        self._rebuilder.count = 0

    @property
    def shape(self) -> torch.Size:
        """The sparse dimensions."""
        return torch.Size(self._store.layout.shape)

    @property
    def dense_shape(self) -> torch.Size:
        """The shape of an entry."""
        return torch.Size(self._dense_shape)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the values that go in and come out."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        """Where the entries are."""
        return self._device

    @property
    def deterministic(self) -> bool:
        """Whether sums always follow the order given."""
        return self._deterministic

    @property
    def capacity(self) -> int:
        """How many entries it can hold without growing."""
        return self._store.capacity

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return self._store.nbytes

    @property
    def nnz(self) -> int:
        """How many entries it holds, zeros included. Waits for the device."""
        return self._read_counters().stored

    @property
    def stats(self) -> Stats:
        """Totals that the device keeps as it adds. Waits for the device."""
        counters = self._read_counters()
        return Stats(
            hit_rate=(counters.updates - counters.new_keys) / max(counters.updates, 1),
            overflow_count=counters.new_keys,
            rebuild_count=self._rebuilder.count,
            mean_update_seconds=counters.nanoseconds / 1e9 / max(counters.batches, 1),
        )

    def __repr__(self) -> str:
        dense = f", dense_shape={self._dense_shape}" if self._dense_shape else ""
        return (
            f"SparseAccumulator({self._store.layout.shape}{dense}, dtype={self._dtype}, "
            f"device='{self._device}', capacity={self.capacity}, deterministic={self._deterministic})"
        )

    def add(
        self,
        indices: Tensor,
        values: Tensor,
        *,
        reduce: str = "sum",
        clamp_min: float | None = None,
        check: bool = True,
    ) -> None:
        """Combine a batch into the entries: all of it, or none of it.

        Args:
            indices: Integers [D, U], or [U] if D = 1, with any repeats. None may be negative.
            values: ``[U, *dense_shape]`` of the accumulator's dtype, or of a half dtype if that is float32.
                They are detached.
            reduce: ``"sum"``, ``"min"`` or ``"max"``. Under the last two, an absent key takes the
                update's value, and NaN wins.
            clamp_min: Raises the entries that the batch touched to this, after the batch.
            check: With ``False`` the call makes no sync, and can be captured and compiled, but cannot
                grow the table: ``reserve`` first. A batch with an index out of range, or with more new
                keys than there is room for, is then rejected, and the next read raises ``ValueError``.

        Raises:
            ValueError: An index is out of range.
        """
        batch = self._checked_batch(indices, values, reduce, clamp_min)
        if check:
            self._add_checked(batch)
        else:
            self._add_unchecked(batch)

    def _checked_batch(self, indices: Tensor, values: Tensor, reduce: str, clamp_min: float | None) -> _Batch:
        indices = arguments.checked_indices(indices, self._dimensions, self._device)
        values = arguments.checked_values(
            values, indices.shape[1], self._dense_shape, self._dtype, self._device
        )
        floor = None if clamp_min is None else arguments.checked_scalar("clamp_min", clamp_min, self._dtype)
        return indices, values, arguments.checked_reduction(reduce), floor, self._deterministic

    @eager
    def _make_room(self, updates: int) -> None:
        self._rebuilder.make_room(updates)

    @eager
    def _add_checked(self, batch: _Batch) -> None:
        verdict = self._store.try_add(*batch)
        if verdict == NO_ROOM:
            verdict = self._rebuilder.retry(lambda: self._store.try_add(*batch), batch[0].shape[1])
        if verdict != ACCEPTED:
            outcome = " No part of the batch was applied."
            raise arguments.bad_index_error(batch[0], self._store.layout.shape, outcome)

    @queued
    def _add_unchecked(self, batch: _Batch) -> None:
        self._store.add(*batch)

    def lookup(self, indices: Tensor, *, check: bool = True) -> Tensor:
        """Return the entries ``[U, *dense_shape]`` at ``indices``, with 0 for an absent key.

        An index out of range raises ``ValueError``. With ``check=False`` it gives 0, and the call makes
        no sync, so it does not count as a read that reports a rejected batch.
        """
        indices = arguments.checked_indices(indices, self._dimensions, self._device)
        found = self._lookup_checked(indices) if check else self._lookup_unchecked(indices)
        return found.view(indices.shape[1], *self._dense_shape).to(self._dtype)

    @eager
    def _lookup_checked(self, indices: Tensor) -> Tensor:
        found, alarm = self._store.checked_lookup(indices)
        if alarm:
            self._read_counters()
            raise arguments.bad_index_error(indices, self._store.layout.shape)
        return found

    @queued
    def _lookup_unchecked(self, indices: Tensor) -> Tensor:
        return self._store.lookup(indices)

    @eager
    def _read_counters(self) -> Counters:
        """Return them, unless there are rejections: those are reported once."""
        counters = self._store.counters()
        if counters.bad_batches or counters.full_batches:
            self._store.set_counters(counters._replace(bad_batches=0, full_batches=0))
            raise arguments.rejection_error(counters)
        return counters

    @eager
    def _entries(self) -> tuple[Tensor, Tensor]:
        self._read_counters()
        return self._store.entries()

    @eager
    def _replace_entries(self, keys: Tensor, values: Tensor, capacity: int) -> None:
        self._store.rebuild(keys, values, self._store.layout, capacity)
        self._rebuilder.count += 1

    def _sorted_entries(self) -> tuple[Tensor, Tensor]:
        keys, values = self._entries()
        keys, order = keys.sort()
        return keys, values.index_select(0, order).view(len(keys), *self._dense_shape)

    @eager
    def to_coo(self) -> Tensor:
        """Return a copy as a sorted, coalesced COO tensor. Its size depends on the data, so it waits."""
        keys, values = self._sorted_entries()
        layout = self._store.layout
        return coo_tensor(layout.decode(keys), values.to(self._dtype), layout.shape, coalesced=True)

    def to_csr(self) -> Tensor:
        """Return a copy as a CSR tensor. There must be two sparse dimensions."""
        arguments.check_matrix_shape(tuple(self.shape))
        return self.to_coo().to_sparse_csr()

    @eager
    def resize(self, shape: Shape) -> None:
        """Enlarge the sparse dimensions. The keys have headroom, so most calls move no entry."""
        old, new = self._store.layout.shape, arguments.checked_shape(shape, self._dense_shape)
        if len(new) != len(old) or any(map(operator.lt, new, old)):
            raise ValueError(f"shape must have {len(old)} dimensions, none smaller than in {old}; got {new}.")
        if new != old:
            self._rebuilder.resize(self._store.layout.resized(new))

    @eager
    def reserve(self, n: int) -> None:
        """Make room for ``n`` new keys beyond those that it holds. Waits for the device."""
        self._rebuilder.reserve(arguments.checked_capacity("n", n))

    def scale_(self, factor: float) -> Self:
        """Multiply every entry. An integer accumulator needs an integer."""
        self._rewrite(SCALE, arguments.checked_scalar("factor", factor, self._dtype, nan=True), 0)
        return self

    def clamp_(self, min: float | None = None, max: float | None = None) -> Self:
        """Clamp every stored entry. Absent ones stay absent."""
        if min is None and max is None:
            raise ValueError("clamp_ needs min, max or both.")
        low, high = extremes(self._dtype)
        low = low if min is None else arguments.checked_scalar("min", min, self._dtype)
        high = high if max is None else arguments.checked_scalar("max", max, self._dtype)
        if low > high:
            raise ValueError(f"min must not exceed max; got {min} and {max}.")
        self._rewrite(CLAMP, low, high)
        return self

    def clear(self) -> None:
        """Drop every entry. The capacity and ``stats`` stay."""
        self._rewrite(CLEAR, 0, 0)

    @queued
    def _rewrite(self, action: int, first: Number, second: Number) -> None:
        self._store.rewrite(action, first, second)

    @eager
    def prune(self, threshold: float = 0) -> None:
        """Drop the entries whose numbers all have a magnitude of at most ``threshold``. NaN stays.

        The table shrinks, though not below what ``capacity`` and ``reserve`` asked for.
        """
        if arguments.checked_scalar("threshold", threshold, torch.float64) < 0:
            raise ValueError(f"threshold must not be negative; got {threshold}.")
        self._rebuilder.prune(int(threshold) if isinstance(threshold, Integral) else float(threshold))

    @eager
    def _state(self) -> _files.State:
        (keys, values), layout = self._sorted_entries(), self._store.layout
        positions = layout.translate(keys, KeyLayout.tight(layout.shape))
        return _files.State(
            layout.shape, self._dense_shape, self._dtype, self._deterministic, positions, values
        )

    def _restore(
        self, state: _files.State, device: Device, backend: Backend | None, capacity: int | None
    ) -> None:
        shape, dense_shape, dtype, deterministic, positions, values = state
        options: dict[str, Any] = {"dtype": dtype, "device": device, "deterministic": deterministic}
        SparseAccumulator.__init__(self, shape, dense_shape=dense_shape, backend=backend, **options)
        keys = KeyLayout.tight(shape).translate(positions.to(self._device), self._store.layout)
        values = values.to(self._device).reshape(len(keys), math.prod(dense_shape))
        if capacity is None:
            capacity = max(self.capacity, with_headroom(len(keys)))
        else:
            self._rebuilder.promised = capacity
        self._store.rebuild(keys, values, self._store.layout, capacity)

    def save(self, path: FilePath) -> None:
        """Write the entries and settings to a safetensors file, replacing it atomically."""
        _files.write(path, self._state())

    @classmethod
    def load(cls, path: FilePath, device: Device = None, *, backend: Backend | None = None) -> Self:
        """Read a saved accumulator onto any device. A damaged or newer file raises ``ValueError``."""
        self, state = cls.__new__(cls), _files.read(path)
        self._restore(state, device, backend, None)
        return self

    # A table holds addresses, so ``copy`` and ``pickle`` go through the stored state.
    def __getstate__(self) -> tuple[Any, ...]:
        return _files.FORMAT.version, tuple(self._state()), self._backend, self.capacity

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        if pickled[0] > _files.FORMAT.version:
            raise ValueError(f"This accumulator was pickled in format version {pickled[0]}. Upgrade unmat.")
        _, fields, backend, capacity = pickled
        state = _files.State(*fields)
        self._restore(state, state.values.device, backend, capacity)
