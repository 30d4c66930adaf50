"""One layer of a ``SparseCache``: its keys and values, and a ``PQIndex`` of the keys."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers.cache_utils import CacheLayerMixin

from .._kv import RECENT_SLACK, CodedTokens, PlainTokens, Tokens
from .._runtime import Backend, address, choose_implementation, current_stream, is_capturing
from .._runtime.torch_compat import mark_static_address
from ..attention import PQIndex
from ..attention._internal import Logits
from ._step_graph import StepGraph

FEW_TOKENS = RECENT_SLACK  # A step of no more, such as a draft that is checked, is decoded token by token.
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
    kv_bits: int | None = None
    offload: bool = False

    @property
    def budget(self) -> int:
        return self.sink + self.top_k + self.window

    @property
    def saves_memory(self) -> bool:
        return self.offload or self.kv_bits is not None


class SparseLayer(CacheLayerMixin):  # type: ignore[misc]
    """Its tokens' room is preallocated. A static layer counts them on the device."""

    is_sliding, is_croppable, supports_early_init = False, True, False
    tokens: Any  # a Tokens, once there is an index
    expected_length = 0  # of a prompt that comes in chunks

    def __init__(self, options: Options) -> None:
        self.options, self.is_compileable, self.is_initialized = options, options.static, False
        self.tokens = None
        self.index: PQIndex | None = None
        self.length: Any = 0
        self.trained_length = 0
        self._graph: tuple[object, StepGraph] | None = None  # with what it was captured for

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_graph": None}  # A copy captures its own.

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "keys" in state:  # as the first release pickled it
            keys, values, state["tokens"] = state.pop("keys"), state.pop("values"), None
            if keys is not None:
                state["tokens"] = PlainTokens(keys, 0, False, state["options"].backend)
                state["tokens"].arrays = [keys, values]
        self.__dict__.update(state)
        if self.options.offload:
            self._pin_addresses()

    def __copy__(self) -> Self:
        return copy.deepcopy(self)  # With the tensors shared, a step of either would spoil the other.

    def _held(self) -> Sequence[Any]:
        if self.tokens is None:
            return None, None
        return self.tokens.arrays if self.tokens.is_exact else self.tokens.read(int(self.length))

    @property
    def keys(self) -> Any:
        """[B, Hkv, its length or more, D]. With ``kv_bits`` they are a decoded copy."""
        return self._held()[0]

    @property
    def values(self) -> Any:
        """Likewise."""
        return self._held()[1]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        options, self.tokens, self.index, self._graph = self.options, None, None, None
        common = key_states, options.capacity, options.offload, options.backend
        tokens: Tokens = (
            PlainTokens(*common)
            if options.kv_bits is None
            else CodedTokens(*common, options.kv_bits, options.sink, options.window)
        )
        self.tokens, self.device, self.batch_size = tokens, key_states.device, len(key_states)
        if options.static:
            with torch.inference_mode(False):
                self.length = torch.zeros((), dtype=torch.int64, device=self.device)
        self.is_initialized = True

    def _pin_addresses(self) -> None:
        """Without this, a compiled step that changes them could not become a CUDA graph."""
        if self.options.static and self.index is not None:
            for tensor in (*self.tokens.arrays, self.length, *self.index._state):
                if tensor is not None:
                    mark_static_address(tensor)

    def update(self, *_: Any, **__: Any) -> Any:
        raise ValueError(
            "A sparse_cache is updated as a whole, by the attention of a model that supports it."
        )

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if not self.options.static:
            return self.length + query_length, 0
        is_tight = self.options.saves_memory and query_length > FEW_TOKENS and not is_compiling()
        return int(self.length) + query_length if is_tight else self.options.capacity, 0

    def get_seq_length(self) -> Any:
        return self.length

    def get_max_length(self) -> int:
        return self.options.capacity if self.options.static else -1

    def is_sparse_for(self, tokens: int) -> bool:
        """A static layer is sparse at any length, so that it has one graph."""
        options = self.options
        is_long = options.static or self.length + tokens > options.budget or options.saves_memory
        return tokens <= FEW_TOKENS and self.index is not None and is_long

    def check_room(self, length: int) -> None:
        if self.options.static and length > self.options.capacity:
            raise ValueError(
                f"max_cache_len is {self.options.capacity}, but the context has reached {length} tokens."
            )

    def store(self, keys: Tensor, values: Tensor, real: Tensor | None, all_keys: Tensor | None = None) -> int:
        """Add tokens, of which ``real`` [B, n] are no padding, and return the length.

        ``all_keys``, these included, spare a retraining from reading them again.
        """
        start = int(self.length)
        end = start + keys.shape[2]
        self.check_room(end)
        if not self.is_initialized or (not start and not self._suits(keys)):
            self.lazy_initialization(keys, values)
        self.check_suits(keys)
        self._make_room(end)
        counters = None if self.index is None else self.index._state.counters
        self.tokens.write(keys.detach(), values.detach(), real, start, counters)
        if self.index is None:
            options = {
                "capacity": self.tokens.capacity,
                "backend": self.options.backend,
                **self.options.coding,
            }
            self.index, self.trained_length = PQIndex.build(keys, mask=real, **options), end
            self._pin_addresses()
        else:
            self.index.append(keys, mask=real)
        self._set_length(end)
        self.retrain_if_due(end, all_keys)
        return end

    def extend(self, keys: Tensor, values: Tensor, real: Tensor | None) -> Sequence[Tensor]:
        """``store`` them, and return all keys and values, with these as they are."""
        start = int(self.length)
        if not start or not self.options.saves_memory:
            end = self.store(keys, values, real)
            return self.tokens.read(end) if start else (keys, values)
        both = self.tokens.read(start, keys.shape[2])
        both[0][:, :, start:], both[1][:, :, start:] = keys.detach(), values.detach()
        self.store(keys, values, real, both[0])
        return both

    def prefetch(self, tokens: int) -> None:
        """Begin the reading that an ``extend`` by so many tokens will do."""
        if self.options.offload and (start := int(self.length)):
            self.tokens.prefetch(start, tokens)

    def _suits(self, keys: Tensor) -> bool:
        return (len(keys), keys.dtype, keys.device) == (self.batch_size, self.tokens.like.dtype, self.device)

    def check_suits(self, keys: Tensor) -> None:
        if not self._suits(keys):
            raise ValueError(
                f"The cache holds a batch of {self.batch_size} in {self.tokens.like.dtype} on {self.device}, "
                f"but got one of {len(keys)} in {keys.dtype} on {keys.device}. "
                "Call its reset(), or make another."
            )

    def _set_length(self, length: int) -> None:
        if self.options.static:
            self.length.fill_(length)
        else:
            self.length = length

    def _make_room(self, length: int) -> None:
        if length > self.tokens.capacity:
            length, self._graph = max(length, self.expected_length), None
            capacity = length + max(_SPARE_TOKENS, int(length * self.tokens.spare_share))
            self.tokens.reserve(capacity, int(self.length))
            if self.index is not None:
                self.index._reserve(capacity, growth=1)

    def decode(
        self, query: Tensor, keys: Tensor, values: Tensor, real: Tensor | None, logits: Logits
    ) -> Tensor:
        """Add one token, and return sparse attention [B, 1, H, D] for ``query`` [B, H, 1, D]."""
        options = self.options
        if not options.static:
            self._make_room(self.length + 1)
        if self._can_replay():
            rule = logits.scale, logits.softcap, address(logits.sinks)
            purpose = options, rule, real is None, query.shape, current_stream(self.device)
            if self._graph is None or self._graph[0] != purpose:
                decode = functools.partial(self._decode, logits=logits)
                self._graph = purpose, StepGraph(decode, query, keys, real)
            output = self._graph[1](query, keys, values, real)
        else:
            output = self._decode(query, keys, values, real, logits)
        if not options.static:
            self.length += 1
            self.retrain_if_due(self.length)
        return output

    def decode_each(
        self, query: Tensor, keys: Tensor, values: Tensor, real: Tensor | None, logits: Logits
    ) -> Tensor:
        """Return [B, n, H, D] for a few tokens, as so many steps would."""
        start, outputs = int(self.length), []
        for at in range(query.shape[2]):
            own = slice(at, at + 1)
            token = (
                query[:, :, own],
                keys[:, :, own],
                values[:, :, own],
                None if real is None else real[:, own],
            )
            outputs.append(self.decode(*token, logits))
            self.retrain_if_due(start + at + 1)
        return torch.cat(outputs, 1)

    def _can_replay(self) -> bool:
        if is_compiling() or torch.is_grad_enabled() or is_capturing(self.device):
            return False
        return choose_implementation(self.options.backend, self.device) == "cuda"

    def _decode(
        self, query: Tensor, keys: Tensor, values: Tensor, real: Tensor | None, logits: Logits
    ) -> Tensor:
        """It uses only the device's count of tokens."""
        index, options, tokens, dtype = self.index, self.options, self.tokens, keys.dtype
        assert index is not None
        tokens.append(keys.detach(), values.detach().to(dtype), real, counters := index._state.counters)
        if options.static:
            self.length.add_(1)
        index.append(keys, mask=real, check=False)
        query = query[:, :, 0].detach().to(dtype)
        selection = index.select(
            query,
            top_k=min(options.top_k, tokens.capacity),
            sink=options.sink,
            window=options.window,
            share_heads=options.share_heads,
            rerank_keys=tokens.arrays[0] if options.rerank_keys else None,
        )
        return tokens.attend(query, selection, logits, counters)[:, None]

    def retraining_length(self) -> int:
        """Return when the centroids are next due.

        They do not matter while the budget covers the context, nor before a prompt's last chunk.
        """
        grown = int(_RETRAINING_GROWTH * self.trained_length)
        return max(grown, self.trained_length + 1, self.options.budget + 1, self.expected_length)

    def retrain_if_due(self, length: int, keys: Tensor | None = None) -> None:
        if self.index is not None and length >= self.retraining_length():
            self.index.retrain(self.tokens.read(length)[0] if keys is None else keys)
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
            self.tokens.crop(int(self.length), length)
            self._set_length(length)
            self.trained_length, self.expected_length = min(self.trained_length, length), 0

    def reset(self) -> None:
        """Forget every token. A static layer keeps its memory, and so its compiled graphs."""
        self._truncate(0)
        if not self.options.static:
            self.tokens = self.index = self._graph = None
            self.is_initialized, self.expected_length = False, 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.index is None:
            return
        self.index.reorder(rows := beam_idx.to(self.device))
        self.tokens.take_rows(rows, int(self.length))
        if len(rows) != self.batch_size:
            self.batch_size, self._graph = len(rows), None
            self._pin_addresses()

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.index is not None:
            self.reorder_cache(torch.arange(self.batch_size, device=self.device).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.index is not None:
            self.reorder_cache(torch.arange(self.batch_size, device=self.device)[indices])
