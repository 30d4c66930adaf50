"""Keeps a ``SparseCache`` in use when Phi-3 and its kin switch to their long rotary embedding.

Past ``original_max_position_embeddings``, their ``prepare_inputs_for_generation`` drops a cache that is
not yet that long, so as to compute its keys again, and ``generate`` would go on with a dense one.
"""

import inspect
from collections.abc import Callable
from typing import Any

from ._cache import SparseCache


class _KeepingCache:
    def __init__(self, prepare: Callable[..., Any]) -> None:
        self._prepare = prepare

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._prepare)  # generate reads it.

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        inputs = self._prepare(*arguments, **options)
        cache = next((value for value in options.values() if isinstance(value, SparseCache)), None)
        if cache is None or any(value is cache for value in inputs.values()):
            return inputs
        cache.reset()  # An empty one is false, and is kept.
        return self._prepare(*arguments, **options | {"next_sequence_length": None})


def keep_cache(model: Any, cache: SparseCache) -> None:
    """Have the model fill this cache again where it would have made another."""
    if not hasattr(model.config, "original_max_position_embeddings"):
        return
    cache.is_false_when_empty = True
    name = "prepare_inputs_for_generation"
    name = f"base_model_{name}" if hasattr(model, f"base_model_{name}") else name  # where PEFT keeps it
    if hasattr(model, name) and not isinstance(getattr(model, name), _KeepingCache):
        setattr(model, name, _KeepingCache(getattr(model, name)))
