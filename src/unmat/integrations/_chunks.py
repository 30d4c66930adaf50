"""Feeds a long prompt in chunks, so that neither its activations nor its mask undo a cache's saving.

``generate``'s own ``prefill_chunk_size`` would compile each chunk, with a mask as wide as a static cache.
"""

from itertools import pairwise
from typing import Any

from torch import Tensor

from .._runtime import cdiv
from ._cache import SparseCache
from ._cache_layer import FEW_TOKENS
from ._wrapping import Preparing, cache_among

CHUNK_TOKENS = 8192  # of all the batch's rows
_MASK_ENTRIES = 2**30
# The inputs that run along the tokens, and in which dimension
_SEQUENCES = {"inputs_embeds": 1} | dict.fromkeys(
    ("attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids"), -1
)
_WHOLE_OUTPUTS = "output_attentions", "output_hidden_states", "output_router_logits"


def _suits_chunks(cache: SparseCache, options: dict[str, Any]) -> bool:
    """Images are not cut, and a dynamic rotary embedding depends on the length of the call."""
    rope = getattr(cache._config, "rope_parameters", None) or {}
    if any(isinstance(one, dict) and one.get("rope_type") == "dynamic" for one in (rope, *rope.values())):
        return False
    if not cache.sparse_layers[0].options.saves_memory or any(map(options.get, _WHOLE_OUTPUTS)):
        return False
    given = {name for name, value in options.items() if isinstance(value, (Tensor, dict, list, tuple))}
    mask = options.get("attention_mask")
    return given <= _SEQUENCES.keys() and (mask is None or (isinstance(mask, Tensor) and mask.dim() == 2))


def _without_last(tokens: int, sequence: Tensor, dim: int) -> Tensor:
    return sequence.narrow(dim, 0, max(0, sequence.shape[dim] - tokens))


class Chunking(Preparing):
    """Runs all chunks but the last, and prepares that one."""

    def __init__(self, prepare: Any, model: Any) -> None:
        super().__init__(prepare)
        self._model = model

    def _ends(self, batch: int, held: int, new: int) -> list[int]:
        """Return where the new tokens' chunks start and end. None is so short as to be sparse."""
        size = max(min(CHUNK_TOKENS, _MASK_ENTRIES // (held + new)) // batch, 2 * FEW_TOKENS + 2)
        count = cdiv(new, size)
        # Phi-3 and its kin choose their rotary embedding by a call's last position.
        switch = getattr(self._model.config, "original_max_position_embeddings", None) or 0
        return [0, *(end for at in range(1, count) if held + (end := new * at // count) > switch), new]

    def __call__(self, input_ids: Tensor, *others: Any, **options: Any) -> Any:
        cache, embeddings = cache_among(options), options.get("inputs_embeds")
        source = embeddings if embeddings is not None and options.get("is_first_iteration") else input_ids
        new = int(options.get("next_sequence_length") or source.shape[1])
        if cache is None or new <= FEW_TOKENS or others or not _suits_chunks(cache, options):
            return self._prepare(input_ids, *others, **options)
        layers = cache.sparse_layers
        held = int(layers[0].length)
        layers[0].check_room(held + new)
        for layer in layers:
            layer.expected_length = held + new
        for start, end in pairwise(self._ends(len(source), held, new)):
            cut = {
                name: _without_last(new - end, options[name], dim)
                for name, dim in _SEQUENCES.items()
                if options.get(name) is not None
            }
            inputs = self._prepare(
                _without_last(new - end, input_ids, 1),
                **options | cut | {"next_sequence_length": end - start},
            )
            if end < new:
                self._model(**inputs)
                del inputs
        return inputs
