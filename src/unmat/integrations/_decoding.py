"""``sparse_cache``: which models it takes, and its options."""

from typing import TYPE_CHECKING, Any

from .._core.checks import checked_count, checked_seed
from .._runtime import Backend, check_backend
from ..attention._internal import checked_codec, checked_tokens

if TYPE_CHECKING:
    from ._cache import SparseCache

# Settings of a config that, unless unset, ask for attention of another kind.
_UNSUPPORTED = {
    "is_encoder_decoder": "an encoder",
    "kv_lora_rank": "latent attention",
    "alibi": "ALiBi biases",
    "num_kv_shared_layers": "keys shared between layers",
}


def _check_model(model: Any) -> None:
    from ._cache import full_attention_layers, refusal

    if not hasattr(model, "set_attn_implementation"):
        raise TypeError(f"model must be a Transformers model; got {type(model).__name__}.")
    config = model.config.get_text_config(decoder=True)
    reasons = [
        f"{feature} ({name})"
        for name, feature in _UNSUPPORTED.items()
        if getattr(config, name, None) or getattr(model.config, name, None)
    ]
    # Some causal models have this flag too, and ignore it.
    if not getattr(config, "is_decoder", True) and not any(
        getattr(part, "is_causal", 0) for part in model.modules()
    ):
        reasons.append("attention in both directions (is_decoder=False)")
    # Some that call the attention interface do not say so, and the second test reads their source.
    if not reasons and not (model.is_backend_compatible() or model._can_set_attn_implementation()):
        reasons.append("attention code that Transformers cannot replace")
    if not (hasattr(config, "num_hidden_layers") and hasattr(config, "num_attention_heads")):
        reasons.append("no single stack of attention layers")
    if not reasons and not full_attention_layers(config):
        kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
        reasons.append(
            f"only {' and '.join(sorted(kinds))} layers".replace("sliding_attention", "sliding-window")
        )
    if reasons:
        raise refusal(type(model).__name__, " and ".join(reasons))


def sparse_cache(
    model: Any,
    *,
    top_k: int,
    sink: int = 4,
    window: int = 64,
    share_heads: bool = False,
    rerank_keys: bool = False,
    subvectors: int = 16,
    bits: int = 4,
    metric: str = "euclidean",
    seed: int = 0,
    capacity: int | None = None,
    max_cache_len: int | None = None,
    kv_bits: int | None = None,
    offload: bool = False,
    backend: Backend | None = None,
) -> "SparseCache":
    """Return a cache with which ``model.generate`` attends to few tokens at each decoding step.

    Layers of full attention are decoded so, and the others keep Transformers' own cache.
    The prompt is attended to densely, and no token is ever dropped. The options are those of
    ``PQIndex.build`` and ``PQIndex.select``, with ``rerank_keys`` a flag. It is for inference only.

    The model's attention implementation becomes one that knows this cache. With any other cache, or
    none, that runs eager attention if the model did, and otherwise SDPA.

    Args:
        capacity: The tokens that it holds before it first grows.
        max_cache_len: Makes it static, so that ``generate`` can compile the decoding step.
        kv_bits: Keeps keys and values as lattice codes of 2, 3 or 4 bits, but for the sink and the window.
        offload: Keeps them in pinned host memory, from which a GPU reads the tokens that it selects.

    Raises:
        ValueError: The model has no layer of full attention, or has latent attention, an encoder or the like.
            One that shows only in the model's code, such as attending twice, is refused by the first step.
        MemoryError: From a step, if the host has no room for what it offloads.
    """
    from .._kv import check_codable
    from . import _attention, _cache, _cache_layer, _chunks, _longrope

    _check_model(model)
    config = model.config.get_text_config(decoder=True)
    dimensions = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    checked_codec(dimensions, subvectors, bits, metric)
    if not isinstance(rerank_keys, bool):
        raise TypeError(
            f"rerank_keys must be a bool, since the cache has the keys; got {type(rerank_keys).__name__}."
        )
    if max_cache_len is not None and (
        capacity is not None or not checked_tokens("max_cache_len", max_cache_len)
    ):
        raise ValueError("max_cache_len must be positive, and is the capacity: give only one of the two.")
    if kv_bits is not None:
        kv_bits = checked_count("kv_bits", kv_bits, "2, 3, 4 or None", 2, 4)
        check_codable(dimensions)
        if rerank_keys:
            raise ValueError(
                "rerank_keys needs the true keys, which kv_bits does not keep: give only one of the two."
            )
    if not isinstance(offload, bool):
        raise TypeError(f"offload must be True or False; got {type(offload).__name__}.")
    check_backend(backend)
    options = _cache_layer.Options(
        top_k=checked_tokens("top_k", top_k),
        sink=checked_tokens("sink", sink),
        window=checked_tokens("window", window),
        share_heads=bool(share_heads),
        rerank_keys=rerank_keys,
        coding={"subvectors": subvectors, "bits": bits, "metric": metric, "seed": checked_seed(seed)},
        backend=backend,
        capacity=checked_tokens("capacity", max_cache_len or capacity or 0),
        static=max_cache_len is not None,
        kv_bits=kv_bits,
        offload=offload,
    )
    if not options.budget:
        raise ValueError("top_k, sink and window must not all be 0.")
    _attention.install(model)
    cache = _cache.SparseCache(config, options, type(model).__name__)
    _longrope.keep_cache(model, cache)
    if options.saves_memory:
        _chunks.Chunking.wrap(model, model)
    return cache
