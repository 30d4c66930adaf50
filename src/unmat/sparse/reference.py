"""The accumulator in plain PyTorch: every batch is concatenated to a COO tensor, which is coalesced."""

import time

import torch
from torch import Tensor

from .._runtime.torch_compat import coo_from_parts
from ._keys import KeyLayout, first_outside
from ._store import ACCEPTED, BAD_INDEX, CLEAR, MIN, NO_ROOM, SCALE, SUM, Counters
from ._values import Number, rounded


def coo_tensor(indices: Tensor, values: Tensor, shape: tuple[int, ...], coalesced: bool) -> Tensor:
    """Wrap entries that are known to be valid. PyTorch 2.11's public constructor would warn."""
    return coo_from_parts(
        len(shape),
        values.dim() - 1,
        (*shape, *values.shape[1:]),
        indices,
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=coalesced,
    )


def _summed_in_order(values: Tensor, entry: Tensor, entries: int) -> Tensor:
    """Add each entry's first value, then its second, and so on."""
    entry, order = entry.sort(stable=True)
    turn = torch.arange(len(entry), device=entry.device) - torch.searchsorted(entry, entry)
    totals = values.new_zeros(entries, values.shape[1])
    for now in turn.argsort().split(turn.bincount().tolist()):
        totals[entry[now]] += values[order[now]]
    return totals


class CooStore:
    """A ``Store`` of sorted ``indices`` [D, N] and ``values`` [N, width]. Its capacity is only a rule."""

    def __init__(
        self, layout: KeyLayout, width: int, dtype: torch.dtype, device: torch.device, capacity: int
    ) -> None:
        self.layout, self.capacity, self._counters = layout, capacity, Counters()
        self.indices = torch.empty(len(layout.shape), 0, dtype=torch.int64, device=device)
        self.values = torch.empty(0, width, dtype=dtype, device=device)

    @property
    def nbytes(self) -> int:
        return self.indices.nbytes + self.values.nbytes

    def enter(self) -> None:
        """Nothing: as with any tensors, the caller orders the streams."""

    def _merged(self, indices: Tensor, values: Tensor, reduce: int, ordered: bool) -> tuple[Tensor, Tensor]:
        indices, values = torch.cat([self.indices, indices], 1), torch.cat([self.values, values])
        if reduce == SUM and not (ordered or torch.are_deterministic_algorithms_enabled()):
            total = coo_tensor(indices, values, self.layout.shape, coalesced=False).coalesce()
            return total.indices(), total.values()
        keys, entry = self.layout.encode(indices).unique(return_inverse=True)
        if reduce == SUM:
            return self.layout.decode(keys), _summed_in_order(values, entry, len(keys))
        places, kind = entry[:, None].expand_as(values), "amin" if reduce == MIN else "amax"
        extremes = values.new_zeros(len(keys), values.shape[1])
        extremes = extremes.scatter_reduce(0, places, values, kind, include_self=False)
        return self.layout.decode(keys), extremes

    def try_add(
        self, indices: Tensor, values: Tensor, reduce: int, floor: Number | None, ordered: bool
    ) -> int:
        started, length = time.perf_counter_ns(), indices.shape[1]
        if first_outside(indices, self.layout.shape):
            return BAD_INDEX
        if not length:
            return ACCEPTED
        values = values.reshape(length, self.values.shape[1]).to(self.values.dtype)
        cells, totals = self._merged(indices.long(), values, reduce, ordered)
        if len(totals) > self.capacity:
            return NO_ROOM
        if floor is not None:
            touched = torch.isin(self.layout.encode(cells), self.layout.encode(indices))
            totals[touched] = totals[touched].clamp(min=rounded(floor, totals.dtype))
        before = self.counters()
        self.indices, self.values = cells, totals
        self._counters = before._replace(
            updates=before.updates + length,
            new_keys=before.new_keys + len(totals) - before.stored,
            batches=before.batches + 1,
            nanoseconds=before.nanoseconds + time.perf_counter_ns() - started,
        )
        return ACCEPTED

    def add(self, indices: Tensor, values: Tensor, reduce: int, floor: Number | None, ordered: bool) -> None:
        if self.try_add(indices, values, reduce, floor, ordered) == ACCEPTED:
            return
        counters, outside = self._counters, first_outside(indices, self.layout.shape)
        if outside is None:
            self._counters = counters._replace(full_batches=counters.full_batches + 1)
            return
        if not counters.bad_batches:
            counters = counters._replace(bad_dimension=outside.dimension, bad_index=outside.value)
        self._counters = counters._replace(bad_batches=counters.bad_batches + 1)

    def lookup(self, indices: Tensor) -> Tensor:
        found = self.values.new_zeros(indices.shape[1], self.values.shape[1])
        if len(self.values):
            at = torch.searchsorted(self.layout.encode(self.indices), self.layout.encode(indices))
            at = at.clamp(max=len(self.values) - 1)
            present = (self.indices[:, at] == indices).all(0)
            found[present] = self.values[at[present]]
        return found

    def checked_lookup(self, indices: Tensor) -> tuple[Tensor, bool]:
        rejected = self._counters.bad_batches or self._counters.full_batches
        return self.lookup(indices), bool(rejected or first_outside(indices, self.layout.shape))

    def rewrite(self, action: int, first: Number, second: Number) -> None:
        first, second = (rounded(number, self.values.dtype) for number in (first, second))
        if action == CLEAR:
            self.indices, self.values = self.indices[:, :0].clone(), self.values[:0].clone()
        else:
            self.values = self.values * first if action == SCALE else self.values.clamp(first, second)

    def counters(self) -> Counters:
        return self._counters._replace(stored=len(self.values))

    def set_counters(self, counters: Counters) -> None:
        self._counters = counters

    def entries(self) -> tuple[Tensor, Tensor]:
        return self.layout.encode(self.indices), self.values

    def relabel(self, layout: KeyLayout) -> None:
        self.layout = layout

    def rebuild(self, keys: Tensor, values: Tensor, layout: KeyLayout, capacity: int) -> None:
        keys, order = keys.sort()
        self.indices, self.values = layout.decode(keys), values[order]
        self.layout, self.capacity = layout, capacity
