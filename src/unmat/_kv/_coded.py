"""Keys and values as lattice codes, but for the sink and the most recent."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime import Backend, cdiv
from ..attention import Selection
from ..attention._internal import COUNTS, Logits
from ..lattice._internal import BLOCK
from . import _ops
from ._backend import backend_for
from ._format import DIMENSIONS_MULTIPLE, MAX_DIMENSIONS, RECENT_SLACK, SEGMENT, Coded, coded_tokens
from ._tokens import Tokens


def check_codable(dimensions: int, dtype: torch.dtype | None = None) -> None:
    """Refuse heads that have no codes."""
    if dimensions % DIMENSIONS_MULTIPLE or dimensions > MAX_DIMENSIONS:
        raise ValueError(
            f"kv_bits needs heads whose size {DIMENSIONS_MULTIPLE} divides, up to {MAX_DIMENSIONS}; "
            f"got {dimensions}."
        )
    if dtype is torch.float64:
        raise TypeError("kv_bits needs a model in float16, bfloat16 or float32; got float64.")


class CodedTokens(Tokens):
    """Its arrays are those of a ``Coded``."""

    is_exact, spare_share = False, 1 / 64

    def __init__(
        self,
        like: Tensor,
        capacity: int,
        offload: bool,
        backend: Backend | None,
        bits: int,
        sink: int,
        window: int,
    ) -> None:
        check_codable(like.shape[3], like.dtype)
        super().__init__(like, offload, backend)
        self.bits, self.sink, self.window = bits, sink, window
        self._ring_start = 0  # Earlier positions have been overwritten, though the length may not show it.
        self.arrays = []
        self.reserve(capacity, 0)
        self.state.sink_positions.fill_(-1)

    @property
    def state(self) -> Coded:
        """The arrays, by name."""
        return Coded(*self.arrays)

    def _layout(self, batch: int, capacity: int) -> list[tuple[Sequence[int], torch.dtype]]:
        (_, heads, _, dimensions), dtype = self.like.shape, self.like.dtype
        slots = self.sink + max(self.window, 1) + SEGMENT + RECENT_SLACK
        return [
            ((batch, heads, capacity, dimensions // BLOCK, 2, self.bits), torch.uint8),
            ((batch, heads, capacity, 2), torch.bfloat16),
            ((batch, heads, cdiv(capacity, SEGMENT), dimensions), dtype),
            ((batch, heads, slots, 2, dimensions), dtype),
            ((batch, self.sink), torch.int64),
        ]

    def _held(self, number: int, array: Tensor, length: int) -> Tensor:
        return array[:, :, : length // SEGMENT] if number == 2 else super()._held(number, array, length)

    def _recent(self, start: int, stop: int) -> Sequence[Tensor]:
        return self.state.exact[:, :, self.state.slots(start, stop)].unbind(3)

    def _note_sink(
        self, keys: Tensor, values: Tensor, real: Tensor | None, start: int, counters: Tensor | None
    ) -> None:
        state, (batch, _, tokens, _) = self.state, keys.shape
        ranks = (keys.new_ones(batch, tokens, dtype=torch.bool) if real is None else real).cumsum(1)
        ranks = ranks if counters is None else ranks + counters[COUNTS:, None]
        wanted = torch.arange(1, self.sink + 1, device=keys.device).repeat(batch, 1)
        places = torch.searchsorted(ranks, wanted)
        is_new = (places < tokens) & (wanted > (0 if counters is None else counters[COUNTS:, None]))
        index = places.clamp(max=tokens - 1)[:, None, :, None]
        found = torch.stack([part.take_along_dim(index, 2) for part in (keys, values)], 3)
        held = state.exact[:, :, : self.sink]
        held.copy_(torch.where(is_new[:, None, :, None, None], found, held))
        state.sink_positions.copy_(torch.where(is_new, start + places, state.sink_positions))

    def write(
        self, keys: Tensor, values: Tensor, real: Tensor | None, start: int, counters: Tensor | None
    ) -> None:
        state, end, new = self.state, start + keys.shape[2], (keys, values.to(keys.dtype))
        first, last = coded_tokens(start, self.window), coded_tokens(end, self.window)
        if first < last:
            pairs = zip(self._recent(first, start), new, strict=True)
            keys, values = (torch.cat(pair, 2).contiguous()[:, :, : last - first] for pair in pairs)
            backend_for(self.backend, keys.device).encode(state, keys, values, first, self.backend)
        kept = min(end - start, state.ring)
        state.exact[:, :, state.slots(end - kept, end)] = torch.stack([part[:, :, -kept:] for part in new], 3)
        self._note_sink(*new, real, start, counters)

    def _decoded(self, first: int, last: int, room: int) -> Sequence[Tensor]:
        batch, heads, _, dimensions = self.like.shape
        keys, values = (self.like.new_empty(batch, heads, last - first + room, dimensions) for _ in "kv")
        if first < last:
            parts = keys[:, :, : last - first], values[:, :, : last - first]
            backend_for(self.backend, keys.device).decode(self.state, *parts, first, self.backend)
        return keys, values

    def read(self, length: int, room: int = 0) -> Sequence[Tensor]:
        state, coded = self.state, coded_tokens(length, self.window)
        both = self._decoded(0, coded, length - coded + room)
        rows, ranks = (state.sink_positions >= 0).nonzero().unbind(1)
        for which, (part, recent) in enumerate(zip(both, self._recent(coded, length), strict=True)):
            part[:, :, coded:length] = recent
            part[rows, :, state.sink_positions[rows, ranks]] = state.exact[rows, :, ranks, which]
        return both

    def append(self, key: Tensor, value: Tensor, real: Tensor | None, counters: Tensor) -> None:
        _ops.append(*self.arrays, counters, key, value, real, self.window, self.backend)

    def attend(self, query: Tensor, selection: Selection, logits: Logits, counters: Tensor) -> Tensor:
        options = self.window, *logits, self.offload, self.backend
        return _ops.attend(query, *self.arrays, counters, *selection, *options)

    def crop(self, length: int, kept: int) -> None:
        """Tokens that are recent again, but are no longer exact, come back from their codes."""
        state, first = self.state, coded_tokens(kept, self.window)
        lost = min(max(self._ring_start, length - state.ring), kept)
        if first < lost:
            found = self._decoded(first, cdiv(lost, SEGMENT) * SEGMENT, 0)
            state.exact[:, :, state.slots(first, lost)] = torch.stack(list(found), 3)[:, :, : lost - first]
        self._ring_start = min(lost, first)
        state.sink_positions.masked_fill_(state.sink_positions >= kept, -1)
