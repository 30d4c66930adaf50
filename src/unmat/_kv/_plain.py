"""Keys and values as the model made them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime import Backend
from ..attention import Selection, sparse_attention
from ..attention._internal import LENGTH, Logits
from . import _ops
from ._prefetch import Prefetch
from ._tokens import Tokens


class PlainTokens(Tokens):
    """Its arrays are the keys and the values."""

    is_exact, spare_share = True, 1 / 8

    def __init__(self, like: Tensor, capacity: int, offload: bool, backend: Backend | None) -> None:
        super().__init__(like, offload, backend)
        self.arrays = []
        self.reserve(capacity, 0)

    def _layout(self, batch: int, capacity: int) -> list[tuple[Sequence[int], torch.dtype]]:
        _, heads, _, dimensions = self.like.shape
        return [((batch, heads, capacity, dimensions), self.like.dtype)] * 2

    def write(
        self, keys: Tensor, values: Tensor, real: Tensor | None, start: int, counters: Tensor | None
    ) -> None:
        for array, new in zip(self.arrays, (keys, values), strict=True):
            array[:, :, start : start + new.shape[2]] = new

    def prefetch(self, length: int, room: int) -> None:
        if self.offload:
            self._prefetched = Prefetch(self.arrays, length, room)

    def read(self, length: int, room: int = 0) -> Sequence[Tensor]:
        if not self.offload:
            return [array[:, :, : length + room] for array in self.arrays]
        ready, self._prefetched = self._prefetched, None
        if ready is None or ready.extent != (length, room):
            ready = Prefetch(self.arrays, length, room)
        return ready.take()

    def append(self, key: Tensor, value: Tensor, real: Tensor | None, counters: Tensor) -> None:
        position = counters[LENGTH : LENGTH + 1]
        self.arrays[0].index_copy_(2, position, key)
        self.arrays[1].index_copy_(2, position, value)

    def attend(self, query: Tensor, selection: Selection, logits: Logits, counters: Tensor) -> Tensor:
        if self.offload:
            return _ops.attend_offloaded(query, *self.arrays, *selection, *logits, self.backend)
        (keys, values), (scale, softcap, sinks) = self.arrays, logits
        return sparse_attention(
            query, keys, values, selection, scale=scale, softcap=softcap, sinks=sinks, backend=self.backend
        )

    def crop(self, length: int, kept: int) -> None:
        self._prefetched = None
