"""``ShardedAccumulator``."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from .._core.checks import Device, checked_device
from .._core.saving import FilePath
from .._runtime import Backend, uncompiled
from ..sparse import SparseAccumulator, Stats
from ..sparse._internal import (
    KeyLayout,
    Shape,
    bad_index_error,
    check_matrix_shape,
    checked_coo,
    checked_indices,
    checked_sizes,
    coo_tensor,
    first_outside,
    read_file,
    write_file,
)
from ._agreement import Agreement
from ._owners import Route, owners_of
from ._ranks import Group, Ranks
from ._reduction import agree_on_settings


def _ranks_on(group: Group, device: Device) -> Ranks:
    """The first message must go by the table's GPU: the current one may be the same on every rank."""
    try:
        place = checked_device(device)
    except (RuntimeError, TypeError, AssertionError):  # Making the table fails too, and tells all ranks.
        place = None
    return Ranks(group, place)


class ShardedAccumulator:
    """A ``SparseAccumulator`` whose keys are spread over the ranks, so that it can outgrow one device.

    It has the same arguments and methods. Every rank must take part in each method, and in ``nnz`` and
    ``stats``, which are of the whole table. Each gives ``add`` and ``lookup`` a batch of its own, which may
    be empty. ``capacity``, ``reserve`` and ``nbytes`` are of this rank's part.
    """

    @uncompiled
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
        group: Group = None,
    ) -> None:
        options: dict[str, Any] = {
            "dense_shape": dense_shape,
            "dtype": dtype,
            "device": device,
            "capacity": capacity,
        }
        self._start(
            _ranks_on(group, device),
            lambda: SparseAccumulator(shape, deterministic=deterministic, backend=backend, **options),
        )

    def _start(self, ranks: Ranks, make_part: Callable[[], SparseAccumulator]) -> None:
        with Agreement(ranks, "ShardedAccumulator") as agreed:
            self._part = make_part()
            agree_on_settings(self._part, ranks, agreed)
        self._ranks = ranks

    @classmethod
    @uncompiled
    def from_coo(cls, tensor: Tensor, *, group: Group = None, **options: Any) -> Self:
        """Start from the sum of the ranks' sparse COO tensors. ``options`` are the constructor's."""
        device = options.get("device")
        ranks = Ranks(group, tensor) if device is None else _ranks_on(group, device)
        with Agreement(ranks, "from_coo"):
            indices, values, shape = checked_coo(tensor)
        self = cls.__new__(cls)
        self._start(
            ranks, lambda: SparseAccumulator._from_entries(indices[:, :0], values[:0], shape, options)
        )
        self.add(indices.to(self.device), values.to(self.device, self.dtype))
        self._part._forget_stats()
        return self

    @property
    def shape(self) -> torch.Size:
        """The sparse dimensions."""
        return self._part.shape

    @property
    def dense_shape(self) -> torch.Size:
        """The shape of an entry."""
        return self._part.dense_shape

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the values that go in and come out."""
        return self._part.dtype

    @property
    def device(self) -> torch.device:
        """Where this rank's entries are."""
        return self._part.device

    @property
    def deterministic(self) -> bool:
        """Whether sums follow the order of the ranks, and then that of each one's batch."""
        return self._part.deterministic

    @property
    def capacity(self) -> int:
        """How many entries this rank can hold without growing."""
        return self._part.capacity

    @property
    def nbytes(self) -> int:
        """The memory that this rank holds."""
        return self._part.nbytes

    @property
    def nnz(self) -> int:
        """How many entries all ranks hold."""
        return sum(self._counts("nnz"))

    @property
    @uncompiled
    def stats(self) -> Stats:
        """Totals over the ranks. The time is the slowest rank's, without the exchange."""
        with Agreement(self._ranks, "stats"):
            counters, own = self._part._read_counters(), self._part.stats
        counts = torch.tensor(
            [counters.updates, counters.new_keys, own.rebuild_count], device=self._ranks.device
        )
        updates, new_keys, rebuilds = self._ranks.total(counts).tolist()
        seconds = self._ranks.greatest_number(own.mean_update_seconds)
        return Stats((updates - new_keys) / max(updates, 1), new_keys, rebuilds, seconds)

    def __repr__(self) -> str:
        return f"ShardedAccumulator(rank {self._ranks.rank} of {self._ranks.size}: {self._part!r})"

    def __reduce__(self) -> Any:
        raise TypeError(
            "A ShardedAccumulator belongs to its group, and cannot be pickled or copied. Use save."
        )

    @uncompiled
    def add(
        self,
        indices: Tensor,
        values: Tensor,
        *,
        reduce: str = "sum",
        clamp_min: float | None = None,
        check: bool = True,
    ) -> None:
        """Combine all ranks' batches into the entries, as one batch: all of it, or none of it.

        The sizes of the messages depend on the indices, so it waits, checks and grows whatever ``check`` is.
        """
        part, ranks = self._part, self._ranks
        with Agreement(ranks, "add") as agreed:
            indices, values, reduction, floor, _ = part._checked_batch(indices, values, reduce, clamp_min)
            self._check_range(indices, " No part of the batch was applied.")
            agreed.same(reduce=reduce, clamp_min=floor, shape=tuple(self.shape))
            route = Route(indices, ranks, agreed, part.capacity - part.nnz)
        indices, values = route.send(indices.T.long()).T, route.send(values.to(self.dtype))
        # A rank that ran out of memory later would leave the batch half applied.
        if any(sum(agreed.counts_for(rank)) > room for rank, room in enumerate(agreed.counts)):
            with Agreement(ranks, "add"):
                part._make_room(len(values))
        part._add_checked((indices, values, reduction, floor, self.deterministic))

    @uncompiled
    def lookup(self, indices: Tensor, *, check: bool = True) -> Tensor:
        """Return the entries at this rank's ``indices``, wherever they are held, with 0 for an absent key.

        An index out of range raises ``ValueError``, or with ``check=False`` gives 0.
        """
        with Agreement(self._ranks, "lookup") as agreed:
            indices = checked_indices(indices, len(self.shape), self.device)
            if check:
                self._check_range(indices)
            route = Route(indices, self._ranks, agreed)
        return route.send_back(self._part.lookup(route.send(indices.T.long()).T, check=False))

    def _check_range(self, indices: Tensor, outcome: str = "") -> None:
        if first_outside(indices, self.shape) is not None:
            raise bad_index_error(indices, tuple(self.shape), outcome)

    @uncompiled
    def _counts(self, call: str) -> list[int]:
        with Agreement(self._ranks, call) as agreed:
            agreed.same(shape=tuple(self.shape))  # A resize may have run out of memory on some ranks.
            agreed.share(self._part.nnz)
        return agreed.counts

    @uncompiled
    def to_coo(self, *, gather: bool = True) -> Tensor:
        """Return the whole as a sorted, coalesced COO tensor, or without ``gather`` this rank's entries.

        Only the whole needs the other ranks.
        """
        if not gather:
            return self._part.to_coo()
        counts, layout = self._counts("to_coo"), KeyLayout.tight(tuple(self.shape))
        keys, values = self._part._entries()
        keys, order = self._ranks.gathered(self._part._store.layout.translate(keys, layout), counts).sort()
        values = self._ranks.gathered(values.to(self.dtype), counts)[order].view(len(keys), *self.dense_shape)
        return coo_tensor(layout.decode(keys), values, layout.shape, coalesced=True)

    def to_csr(self, *, gather: bool = True) -> Tensor:
        """Return the same as a CSR tensor. There must be two sparse dimensions."""
        check_matrix_shape(tuple(self.shape))
        return self.to_coo(gather=gather).to_sparse_csr()

    @uncompiled
    def _on_each(self, method: str, **options: Any) -> None:
        """With equal arguments, a method refuses on all ranks or on none, unless memory is short."""
        with Agreement(self._ranks, method) as agreed:
            agreed.same(**options)
        with Agreement(self._ranks, method):
            getattr(self._part, method)(**options)

    @uncompiled
    def resize(self, shape: Shape) -> None:
        """Enlarge the sparse dimensions. No entry changes its owner."""
        with Agreement(self._ranks, "resize"):
            shape = checked_sizes("shape", shape)
        self._on_each("resize", shape=shape)

    @uncompiled
    def reserve(self, n: int) -> None:
        """Make room for ``n`` new keys on this rank."""
        with Agreement(self._ranks, "reserve"):
            self._part.reserve(n)

    def scale_(self, factor: float) -> Self:
        """Multiply every entry."""
        self._on_each("scale_", factor=factor)
        return self

    def clamp_(self, min: float | None = None, max: float | None = None) -> Self:
        """Clamp every stored entry."""
        self._on_each("clamp_", min=min, max=max)
        return self

    def clear(self) -> None:
        """Drop every entry."""
        self._on_each("clear")

    def prune(self, threshold: float = 0) -> None:
        """Drop the entries whose numbers all have a magnitude of at most ``threshold``."""
        self._on_each("prune", threshold=threshold)

    @uncompiled
    def save(self, path: FilePath) -> None:
        """Have the first rank write a ``SparseAccumulator``'s file, which must fit in its host's memory."""
        ranks = self._ranks
        with Agreement(ranks, "save") as agreed:
            state = self._part._state()
            agreed.same(shape=state.shape)
            agreed.share(len(state.positions))
        pieces = [
            [ranks.handed_to_first(part, sender, count).cpu() for sender, count in enumerate(agreed.counts)]
            for part in (state.positions, state.values)
        ]
        with Agreement(ranks, "save"):
            if ranks.rank == 0:
                positions, order = torch.cat(pieces[0]).sort()
                write_file(path, state._replace(positions=positions, values=torch.cat(pieces[1])[order]))

    @classmethod
    @uncompiled
    def load(
        cls, path: FilePath, device: Device = None, *, backend: Backend | None = None, group: Group = None
    ) -> Self:
        """Read an accumulator's file, whoever saved it. Every rank must be able to open it."""
        ranks = _ranks_on(group, device)

        def read_part() -> SparseAccumulator:
            part, state = SparseAccumulator.__new__(SparseAccumulator), read_file(path)
            is_own = owners_of(KeyLayout.tight(state.shape).decode(state.positions), ranks.size) == ranks.rank
            own = state._replace(positions=state.positions[is_own], values=state.values[is_own])
            part._restore(own, device, backend, None)
            return part

        self = cls.__new__(cls)
        self._start(ranks, read_part)
        return self
