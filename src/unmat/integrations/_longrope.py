"""Keeps a ``SparseCache`` in use when Phi-3 and its kin switch to their long rotary embedding.

Past ``original_max_position_embeddings``, their ``prepare_inputs_for_generation`` drops a cache that is
not yet that long, so as to compute its keys again, and ``generate`` would go on with a dense one.
"""

from typing import Any

from ._cache import SparseCache
from ._wrapping import Preparing, cache_among


class _KeepingCache(Preparing):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        inputs = self._prepare(*arguments, **options)
        cache = cache_among(options)
        if cache is None or any(value is cache for value in inputs.values()):
            return inputs
        cache.reset()  # An empty one is false, and is kept.
        return self._prepare(*arguments, **options | {"next_sequence_length": None})


def keep_cache(model: Any, cache: SparseCache) -> None:
    """Have the model fill this cache again where it would have made another."""
    if not hasattr(model.config, "original_max_position_embeddings"):
        return
    cache.is_false_when_empty = True
    _KeepingCache.wrap(model)
