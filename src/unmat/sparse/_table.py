"""The hash table's memory. table.cuh describes it, and the CPU's loops keep the same arrangement."""

import torch
from torch import Tensor

from .._runtime import cdiv, streams
from . import _header, _ops
from ._backend import backend_for
from ._keys import KeyLayout
from ._store import Counters
from ._values import Number

_BUCKET_WORDS = 8
_ENTRIES_PER_BUCKET = 3  # of its four slots


def _words(numbers: list[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


class HashTable:
    """A ``Store`` whose ``header``, ``slots`` and ``rows`` the kernels work on."""

    def __init__(
        self, layout: KeyLayout, width: int, dtype: torch.dtype, device: torch.device, capacity: int
    ) -> None:
        self._kernels, self._device = backend_for("kernel", device), device
        self._stream = streams.current_stream(device) if device.type == "cuda" else None
        with torch.inference_mode(False):  # or it could not be updated outside that mode
            self.header = torch.zeros(_header.WORDS, dtype=torch.int64, device=device)
            self._sizes = self.header[_header.SIZES :][: len(layout.shape)]
        self._staging = _words([*layout.shape])
        self._staged_sizes = self._staging.numpy()
        nothing = torch.empty(0, width, dtype=dtype, device=device)
        self._install(self.header[:0], nothing, layout, capacity, Counters())

    @property
    def nbytes(self) -> int:
        return self.header.nbytes + self.slots.nbytes + self.rows.nbytes

    def enter(self) -> None:
        if self._stream is None:
            return
        current = streams.current_stream(self._device)
        # A graph cannot wait for work outside it; its replays are the caller's to order.
        if current is not self._stream and not streams.is_capturing(self._device):
            streams.switch_stream(self._stream, current, (self.header, self.slots, self.rows))
            self._stream = current

    def try_add(
        self, indices: Tensor, values: Tensor, reduce: int, floor: Number | None, ordered: bool
    ) -> int:
        return self._kernels.add(
            self.header, self.slots, self.rows, indices, values, reduce, floor, ordered, True
        )

    def add(self, indices: Tensor, values: Tensor, reduce: int, floor: Number | None, ordered: bool) -> None:
        _ops.add(self.header, self.slots, self.rows, indices, values, reduce, floor, ordered)

    def lookup(self, indices: Tensor) -> Tensor:
        return _ops.lookup(self.header, self.slots, self.rows, indices)

    def checked_lookup(self, indices: Tensor) -> tuple[Tensor, bool]:
        return self._kernels.lookup(self.header, self.slots, self.rows, indices, True)

    def rewrite(self, action: int, first: Number, second: Number) -> None:
        _ops.rewrite(self.header, self.slots, self.rows, action, first, second)

    def counters(self) -> Counters:
        return Counters(*self.header.tolist()[_header.COUNTERS])

    def set_counters(self, counters: Counters) -> None:
        self.header[_header.COUNTERS].copy_(_words([*counters]))

    def entries(self) -> tuple[Tensor, Tensor]:
        stored, width = self.counters().stored, self.rows.shape[1]
        keys = self.slots.new_empty(stored)
        values = self.rows.new_empty(stored, 1) if width == 1 else self.rows[:stored]
        if stored:
            self._kernels.list_entries(self.header, self.slots, self.rows, keys, values)
        return keys, values

    def relabel(self, layout: KeyLayout) -> None:
        # The driver takes its own copy of unpinned memory at once, so this need not wait.
        self._staged_sizes[:] = layout.shape
        self._sizes.copy_(self._staging, non_blocking=True)
        self.layout = layout

    def rebuild(self, keys: Tensor, values: Tensor, layout: KeyLayout, capacity: int) -> None:
        self._install(keys, values, layout, capacity, self.counters()._replace(stored=len(keys)))

    def _install(
        self, keys: Tensor, values: Tensor, layout: KeyLayout, capacity: int, counters: Counters
    ) -> None:
        buckets, width = max(4, cdiv(capacity, _ENTRIES_PER_BUCKET)), values.shape[1]
        with torch.inference_mode(False):
            rows = torch.empty(0 if width == 1 else capacity, width, dtype=values.dtype, device=self._device)
            slots = self.header.new_zeros(buckets, _BUCKET_WORDS)
        if len(keys):
            if width != 1:
                rows[: len(keys)] = values
            # With a header that is not at its home, kernels use the tensors that they are given.
            self._kernels.fill(torch.zeros_like(self.header), slots, rows, keys, values)
        words = [0] * _header.WORDS
        words[: _header.STORED] = self.header.data_ptr(), slots.data_ptr(), rows.data_ptr(), buckets, capacity
        words[_header.COUNTERS], words[_header.LAYOUT] = counters, _header.layout_words(layout)
        header = _words(words)
        # Python takes a KeyboardInterrupt only at a call or a loop, so none can part these two lines.
        self.slots, self.rows, self.layout, self.capacity = slots, rows, layout, capacity
        self.header.copy_(header)
