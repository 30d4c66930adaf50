"""``PQIndex``."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._core.checks import Device, check_same_device, checked_device, checked_mask, checked_seed
from .._core.saving import FilePath
from .._runtime import Backend, check_backend, is_capturing, uncompiled
from . import _files, _ops, _training
from ._arguments import check_heads, checked_codec, checked_floats, checked_keys, checked_tokens
from ._backend import backend_of
from ._codec import Codec
from ._state import COUNTS, LENGTH, MAX_TOKENS, REJECTED, Selection, State

_SPARE_TOKENS = 256


class PQIndex:
    """A few bytes for each cached key, from which a query finds the keys that are worth attending to.

    A key is cut into subvectors, and each is replaced by the number of its nearest centroid (product
    quantisation; Jégou et al. 2011). Make one with ``build`` or ``load``.

    Example:
        >>> keys = torch.randn(1, 2, 1000, 64)
        >>> index = PQIndex.build(keys)
        >>> index.select(torch.randn(1, 8, 64), top_k=100).indices.shape
        torch.Size([1, 8, 168])
    """

    _state: State
    _codec: Codec
    _seed: int
    _backend: Backend | None
    _known_length: int | None  # saves reading the device's
    _in_graph: bool  # whether a graph may change the device's length, and hold the state's addresses
    _outgrown: list[State]

    def __init__(self) -> None:
        raise TypeError("Make a PQIndex with PQIndex.build(keys) or PQIndex.load(path).")

    @classmethod
    def _of(cls, state: State, codec: Codec, length: int, seed: int, backend: Backend | None) -> Self:
        self = cls.__new__(cls)
        self._state, self._codec, self._seed, self._backend = state, codec, seed, backend
        self._known_length, self._in_graph, self._outgrown = length, False, []
        return self

    @classmethod
    def build(
        cls,
        keys: Tensor,
        *,
        subvectors: int = 16,
        bits: int = 4,
        metric: str = "euclidean",
        mask: Tensor | None = None,
        capacity: int | None = None,
        seed: int = 0,
        backend: Backend | None = None,
    ) -> Self:
        """Train centroids for each batch row and KV head, by k-means on a sample, and code every key.

        Args:
            keys: [B, Hkv, N, D], after any rotary embedding.
            subvectors: How many parts a key is cut into; it divides D.
            bits: For each part, from 1 to 8.
            metric: ``"euclidean"``, or ``"ip"``, which codes each subvector x with the extra coordinate
                √(φ − ‖x‖²), where φ is the greatest ‖x‖².
            mask: [B, N], True at real tokens. Padding is never read, scored or selected.
            capacity: The tokens that it can hold before it grows; N + 256 by default.
            backend: Also the default for its methods.
        """
        keys = checked_keys("keys", keys)
        batch, _, tokens, dimensions = keys.shape
        codec, seed = checked_codec(dimensions, subvectors, bits, metric), checked_seed(seed)
        mask = None if mask is None else checked_mask("mask", mask, (batch, tokens), "keys", keys.device)
        capacity = min(tokens + _SPARE_TOKENS, MAX_TOKENS) if capacity is None else capacity
        capacity = checked_tokens("capacity", capacity)
        if capacity < tokens:
            raise ValueError(f"capacity must be at least the keys' {tokens} tokens; got {capacity}.")
        check_backend(backend)
        return cls._of(_coded(keys, mask, codec, capacity, seed, backend), codec, tokens, seed, backend)

    @property
    def length(self) -> int:
        """The tokens that it holds, padding included. It waits for the device if a graph may have added some.

        Raises:
            ValueError: Once, if an unchecked ``append`` has found no room since the last read.
        """
        if self._known_length is None or self._in_graph:
            length, rejected = self._state.counters[: REJECTED + 1].tolist()
            self._known_length = length
            if rejected:
                self._state.counters[REJECTED] = 0
                raise ValueError(
                    f"append(check=False) left out {rejected} tokens that did not fit the capacity of "
                    f"{self.capacity}; the index holds the other {length}. Build it with a larger capacity."
                )
        assert self._known_length is not None
        return self._known_length

    @property
    def capacity(self) -> int:
        """The tokens that it can hold without growing."""
        return self._state.positions.shape[1]

    @property
    def device(self) -> torch.device:
        """Where it is."""
        return self._state.codes.device

    @property
    def nbytes(self) -> int:
        """The memory of its codes, centroids and positions."""
        return sum(part.nbytes for part in self._state if part is not None)

    def __copy__(self) -> Self:
        """Copy the tensors too: with them shared, an append to either index would spoil the other."""
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        codec, (batch, kv_heads) = self._codec, self._state.codes.shape[:2]
        metric = "ip" if codec.augmented else "euclidean"
        return (
            f"PQIndex(batch={batch}, kv_heads={kv_heads}, subvectors={codec.subvectors}, bits={codec.bits}, "
            f"metric={metric!r}, capacity={self.capacity}, device='{self.device}')"
        )

    def _checked_keys(self, name: str, keys: Tensor) -> Tensor:
        (batch, kv_heads, _, _), codec = self._state.codes.shape, self._codec
        sizes = batch, kv_heads, None, codec.subvectors * codec.size
        keys = checked_floats(name, keys, "[B, Hkv, N, D]", sizes)
        check_same_device(name, keys, "the index", self.device)
        return keys

    def _checked_query(self, query: Tensor) -> Tensor:
        batch, kv_heads, _, _ = (codes := self._state.codes).shape
        sizes = batch, None, self._codec.subvectors * self._codec.size
        query = checked_floats("query", query, "[B, H, D]", sizes)
        check_heads(query, kv_heads, "the index", codes.device)
        return query

    def _chosen(self, backend: Backend | None) -> Backend | None:
        if backend is None:
            return self._backend
        check_backend(backend)
        return backend

    def _note_tracing(self) -> bool:
        """Say whether this call is going into a graph, and remember if so."""
        traced = is_compiling() or is_capturing(self.device)
        if traced:
            self._in_graph = True
        return traced

    def _replace(self, state: State) -> None:
        if self._in_graph:
            self._outgrown.append(self._state)
        self._state = state

    def append(
        self, keys: Tensor, *, mask: Tensor | None = None, check: bool = True, backend: Backend | None = None
    ) -> None:
        """Code ``keys`` [B, Hkv, n, D] onto the end, in O(n). ``mask`` [B, n] is True at real tokens.

        With ``check=False`` it can be captured and compiled, but cannot grow: keys that do not all fit
        are left out, and the next read of ``length`` raises, as do the methods that need it.
        """
        keys, backend = self._checked_keys("keys", keys), self._chosen(backend)
        batch, _, tokens, _ = keys.shape
        mask = None if mask is None else checked_mask("mask", mask, (batch, tokens), "keys", keys.device)
        if check and is_compiling():
            return torch.compiler.disable(self.append)(keys, mask=mask, backend=backend)
        traced = self._note_tracing()
        if check and traced:
            raise RuntimeError("append can be captured into a CUDA graph only with check=False.")
        if check:
            self._reserve(self.length + tokens)
        if tokens:
            _ops.append(*self._state, keys, mask, backend)
        if not traced and self._known_length is not None:
            fits = self._known_length + tokens <= self.capacity
            self._known_length = self._known_length + tokens if fits else None

    def _reserve(self, tokens: int, growth: float = 1.5) -> None:
        if tokens <= self.capacity:
            return
        if tokens > MAX_TOKENS:
            raise ValueError(f"An index holds up to 2^30 tokens; this would be {tokens}.")
        old, capacity = self._state, min(max(tokens, int(growth * self.capacity)), MAX_TOKENS)
        state = State.empty(old.centroids, old.phi, self._codec, capacity)
        state.codes[:, :, : old.codes.shape[2]] = old.codes
        state.positions[:, : self.capacity] = old.positions
        state.counters.copy_(old.counters)
        self._replace(state)

    def retrain(self, keys: Tensor) -> None:
        """Train anew on the keys that it holds, [B, Hkv, N, D] or longer, and code them again, in place.

        Centroids fit later keys less and less, so call it whenever the length has grown by a fifth or so.
        """
        keys, length = self._checked_keys("keys", keys), self.length
        if keys.shape[2] < length:
            raise ValueError(f"keys must have the index's {length} tokens or more; got {keys.shape[2]}.")
        if length:
            mask = self._state.mask(length)
            coded = _coded(keys[:, :, :length], mask, self._codec, self.capacity, self._seed, self._backend)
            self._overwrite(coded)

    def _overwrite(self, state: State) -> None:
        for old, new in zip(self._state, state, strict=True):
            if old is not None and new is not None:
                old.copy_(new)

    def reorder(self, batch_indices: Tensor | Sequence[int]) -> None:
        """Make row i what row ``batch_indices[i]`` was, as in beam search; in place if B stays."""
        rows, batch = torch.as_tensor(batch_indices, device=self.device), len(self._state.codes)
        if rows.dim() != 1 or not len(rows):
            raise ValueError(
                f"batch_indices must be a vector of one or more rows; got shape {tuple(rows.shape)}."
            )
        if rows.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"batch_indices must be int64 or int32; got {rows.dtype}.")
        if ((rows < 0) | (rows >= batch)).any():
            raise ValueError(f"batch_indices must be from 0 to {batch - 1}; got {rows.tolist()}.")
        self._take_rows(rows)

    def _take_rows(self, rows: Tensor) -> None:
        centroids, phi, codes, positions, counters = self._state
        with torch.inference_mode(False):
            counters = torch.cat([counters[:COUNTS], counters[COUNTS:][rows]])
            phi = None if phi is None else phi[rows]
            state = State(centroids[rows], phi, codes[rows], positions[rows], counters)
        if len(rows) == len(codes):
            self._overwrite(state)
        else:
            self._replace(state)

    def crop(self, length: int) -> None:
        """Keep no more than the first ``length`` tokens, padding included."""
        length, state = checked_tokens("length", length), self._state
        traced = self._note_tracing()
        state.counters[COUNTS:] = (state.is_real() & (state.positions < length)).sum(1)
        state.counters[LENGTH].clamp_(max=length)
        if not traced and self._known_length is not None:
            self._known_length = min(self._known_length, length)

    @uncompiled
    def scores(self, query: Tensor, *, backend: Backend | None = None) -> Tensor:
        """Return float32 [B, H, N]: ``query`` [B, H, D] · each key's reconstruction, and −inf at padding.

        Its size is the index's length, so it cannot be captured.
        """
        query = self._checked_query(query)
        return backend_of(self._chosen(backend), query).scores(self._state, query, self.length)

    def select(
        self,
        query: Tensor,
        *,
        top_k: int,
        sink: int = 4,
        window: int = 64,
        share_heads: bool = False,
        rerank_keys: Tensor | None = None,
        backend: Backend | None = None,
    ) -> Selection:
        """List each head's first ``sink`` and last ``window`` real tokens, and the ``top_k`` best between.

        The best are exactly those by ``scores``, with NaN last and ties to the lower position. It makes
        no sync, and one captured graph serves every length up to the capacity.

        Args:
            query: [B, H, D], where Hkv divides H.
            share_heads: Give a KV head's query heads one list, that of their mean.
            rerank_keys: The true keys [B, Hkv, N or more, D], by which the ``top_k`` are picked from
                twice as many.
        """
        query = self._checked_query(query)
        self._note_tracing()
        top_k, sink = checked_tokens("top_k", top_k), checked_tokens("sink", sink)
        window = checked_tokens("window", window)
        checked_tokens("sink + top_k + window", sink + top_k + window)
        if rerank_keys is not None:
            rerank_keys = self._checked_keys("rerank_keys", rerank_keys)
            if not self._in_graph and rerank_keys.shape[2] < (self._known_length or 0):
                raise ValueError(
                    f"rerank_keys must have the index's {self._known_length} tokens or more; "
                    f"got {rerank_keys.shape[2]}."
                )
        centroids, _, codes, positions, counters = self._state
        found = _ops.select(
            centroids, codes, positions, counters, query, rerank_keys,
            top_k, sink, window, bool(share_heads), self._chosen(backend),
        )  # fmt: skip
        return found if type(found) is Selection else Selection(*found)

    def save(self, path: FilePath) -> None:
        """Write it to a safetensors file, replacing that atomically."""
        _files.write(path, self._state, self._codec, self.length, self._seed)

    @classmethod
    def load(cls, path: FilePath, device: Device = None, *, backend: Backend | None = None) -> Self:
        """Read a saved index onto any device. A damaged or newer file raises ``ValueError``."""
        check_backend(backend)
        return cls._of(*_files.read(path, checked_device(device)), backend)


def _coded(
    keys: Tensor, mask: Tensor | None, codec: Codec, capacity: int, seed: int, backend: str | None
) -> State:
    implementation = backend_of(backend, keys)
    centroids, phi = _training.train(keys, mask, codec, _training.ITERATIONS, seed, implementation.assign)
    state = State.empty(centroids, phi, codec, capacity)
    implementation.append(state, keys, mask)
    return state
