"""One layer of a ``SparseCache``: its keys and values, and a ``PQIndex`` of the keys."""

import copy
import functools
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers.cache_utils import CacheLayerMixin

from .._runtime import Backend, choose_implementation, current_stream, is_capturing
from .._runtime.torch_compat import mark_static_address
from ..attention import PQIndex, sparse_attention
from ..attention._internal import LENGTH
from ._step_graph import StepGraph

_SPARE_TOKENS = 256
_RETRAINING_GROWTH = 1.2


class Options(NamedTuple):
    """The arguments of ``sparse_cache``, checked."""

    top_k: int
    sink: int
    window: int
    share_heads: bool
    rerank_keys: bool
    coding: dict[str, Any]
    backend: Backend | None
    capacity: int
    static: bool

    @property
    def budget(self) -> int:
        return self.sink + self.top_k + self.window


class SparseLayer(CacheLayerMixin):  # type: ignore[misc]
    """``keys`` and ``values`` are preallocated. A static layer counts its tokens on the device."""

    is_sliding, is_croppable, supports_early_init = False, True, False
    keys: Any
    values: Any

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options, self.is_compileable = options, options.static
        self.index: PQIndex | None = None
        self.length: Any = 0
        self.trained_length = 0
        self._graph: tuple[object, StepGraph] | None = None  # with what it was captured for

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_graph": None}  # A copy captures its own.

    def __copy__(self) -> Self:
        return copy.deepcopy(self)  # With the tensors shared, a step of either would spoil the other.

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.device, self.index = key_states.device, None
        self._hold(key_states[:, :, :0], value_states[:, :, :0], self.options.capacity)
        if self.options.static:
            with torch.inference_mode(False):
                self.length = torch.zeros((), dtype=torch.int64, device=self.device)
        self.is_initialized = True

    def _hold(self, keys: Tensor, values: Tensor, capacity: int) -> None:
        batch, heads, tokens, dimensions = keys.shape
        with torch.inference_mode(False):  # or they could not be updated outside that mode
            self.keys, self.values = (keys.new_empty(batch, heads, capacity, dimensions) for _ in "kv")
        self.keys[:, :, :tokens], self.values[:, :, :tokens] = keys.detach(), values.detach()
        self.batch_size, self._graph = batch, None

    def _pin_addresses(self) -> None:
        """Without this, a compiled step that changes them could not become a CUDA graph."""
        if self.options.static and self.index is not None:
            for tensor in (self.keys, self.values, self.length, *self.index._state):
                if tensor is not None:
                    mark_static_address(tensor)

    def update(self, *_: Any, **__: Any) -> Any:
        raise ValueError(
            "A sparse_cache is updated as a whole, by the attention of a model that supports it."
        )

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.options.capacity if self.options.static else self.length + query_length, 0

    def get_seq_length(self) -> Any:
        return self.length

    def get_max_length(self) -> int:
        return self.options.capacity if self.options.static else -1

    def is_sparse_for(self, tokens: int) -> bool:
        """A static layer is sparse at any length, so that it has one graph."""
        is_long = self.options.static or self.length >= self.options.budget
        return tokens == 1 and self.index is not None and is_long

    def check_room(self, length: int) -> None:
        if self.options.static and length > self.options.capacity:
            raise ValueError(
                f"max_cache_len is {self.options.capacity}, but the context has reached {length} tokens."
            )

    def store(self, keys: Tensor, values: Tensor, real: Tensor | None) -> int:
        """Add tokens, of which ``real`` [B, n] are no padding, and return the length."""
        start = int(self.length)
        end = start + keys.shape[2]
        self.check_room(end)
        if not self.is_initialized or (not start and not self._suits(keys)):
            self.lazy_initialization(keys, values)
        self.check_suits(keys)
        self._make_room(end)
        self.keys[:, :, start:end], self.values[:, :, start:end] = keys.detach(), values.detach()
        if self.index is None:
            options = {"capacity": self.keys.shape[2], "backend": self.options.backend, **self.options.coding}
            self.index, self.trained_length = PQIndex.build(keys, mask=real, **options), end
            self._pin_addresses()
        else:
            self.index.append(keys, mask=real)
        self._set_length(end)
        self.retrain_if_due(end)
        return end

    def _suits(self, keys: Tensor) -> bool:
        return (len(keys), keys.dtype, keys.device) == (len(self.keys), self.keys.dtype, self.device)

    def check_suits(self, keys: Tensor) -> None:
        if not self._suits(keys):
            raise ValueError(
                f"The cache holds a batch of {len(self.keys)} in {self.keys.dtype} on {self.device}, but got "
                f"one of {len(keys)} in {keys.dtype} on {keys.device}. Call its reset(), or make another."
            )

    def _set_length(self, length: int) -> None:
        if self.options.static:
            self.length.fill_(length)
        else:
            self.length = length

    def _make_room(self, length: int) -> None:
        if length > self.keys.shape[2]:
            held, capacity = slice(int(self.length)), length + max(_SPARE_TOKENS, length // 8)
            self._hold(self.keys[:, :, held], self.values[:, :, held], capacity)
            if self.index is not None:
                self.index._reserve(capacity)

    def decode(
        self, query: Tensor, keys: Tensor, values: Tensor, real: Tensor | None, scale: float | None
    ) -> Tensor:
        """Add one token, and return sparse attention [B, 1, H, D] for ``query`` [B, H, 1, D]."""
        options = self.options
        if not options.static:
            self._make_room(self.length + 1)
        if self._can_replay():
            purpose = options, scale, real is None, query.shape, current_stream(self.device)
            if self._graph is None or self._graph[0] != purpose:
                decode = functools.partial(self._decode, scale=scale)
                self._graph = purpose, StepGraph(decode, query, keys, real)
            output = self._graph[1](query, keys, values, real)
        else:
            output = self._decode(query, keys, values, real, scale)
        if not options.static:
            self.length += 1
            self.retrain_if_due(self.length)
        return output

    def _can_replay(self) -> bool:
        if is_compiling() or torch.is_grad_enabled() or is_capturing(self.device):
            return False
        return choose_implementation(self.options.backend, self.device) == "cuda"

    def _decode(
        self, query: Tensor, keys: Tensor, values: Tensor, real: Tensor | None, scale: float | None
    ) -> Tensor:
        """It uses only the device's count of tokens."""
        index, options, dtype = self.index, self.options, self.keys.dtype
        assert index is not None
        position = (self.length if options.static else index._state.counters[LENGTH])[None]
        self.keys.index_copy_(2, position, keys.detach())
        self.values.index_copy_(2, position, values.detach().to(dtype))
        if options.static:
            self.length.add_(1)
        index.append(keys, mask=real, check=False)
        query = query[:, :, 0].to(dtype)
        selection = index.select(
            query,
            top_k=min(options.top_k, self.keys.shape[2]),
            sink=options.sink,
            window=options.window,
            share_heads=options.share_heads,
            rerank_keys=self.keys if options.rerank_keys else None,
        )
        output = sparse_attention(
            query, self.keys, self.values, selection, scale=scale, backend=options.backend
        )
        return output[:, None]

    def retraining_length(self) -> int:
        """Return when the centroids are next due. They do not matter while the budget covers the context."""
        grown = int(_RETRAINING_GROWTH * self.trained_length)
        return max(grown, self.trained_length + 1, self.options.budget + 1)

    def retrain_if_due(self, length: int) -> None:
        if self.index is not None and length >= self.retraining_length():
            self.index.retrain(self.keys)
            self.trained_length = length

    def crop(self, tokens_to_remove: int) -> None:
        """Remove that many tokens if it is negative. A positive number is, as in 5.17, the length to keep."""
        count = int(tokens_to_remove)
        if count and self.index is not None:
            length = int(self.length)
            self._truncate(min(count, length) if count > 0 else max(length + count, 0))

    def _truncate(self, length: int) -> None:
        if self.index is not None:
            self.index.crop(length)
            self._set_length(length)
            self.trained_length = min(self.trained_length, length)

    def reset(self) -> None:
        """Forget every token. A static layer keeps its memory, and so its compiled graphs."""
        self._truncate(0)
        if not self.options.static:
            self.keys = self.values = self.index = self._graph = None
            self.is_initialized = False

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.index is None:
            return
        rows, length = beam_idx.to(self.device), int(self.length)
        self.index.reorder(rows)
        keys, values = self.keys[:, :, :length][rows], self.values[:, :, :length][rows]
        if len(rows) == len(self.keys):
            self.keys[:, :, :length], self.values[:, :, :length] = keys, values
        else:
            self._hold(keys, values, self.keys.shape[2])
            self._pin_addresses()

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.index is not None:
            self.reorder_cache(torch.arange(len(self.keys), device=self.device).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.index is not None:
            self.reorder_cache(torch.arange(len(self.keys), device=self.device)[indices])
