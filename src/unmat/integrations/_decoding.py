"""``sparse_cache``: which models it takes, and its options."""

from typing import TYPE_CHECKING, Any

from .._core.checks import checked_seed
from .._runtime import Backend, check_backend
from ..attention._internal import checked_codec, checked_tokens

if TYPE_CHECKING:
    from ._cache import SparseCache

# Settings of a config that, unless unset, ask for attention of another kind.
_UNSUPPORTED = {
    "is_encoder_decoder": "an encoder",
    "attn_logit_softcapping": "soft-capping of attention logits",
    "kv_lora_rank": "latent attention",
    "alibi": "ALiBi biases",
    "num_kv_shared_layers": "keys shared between layers",
}
_UNSUPPORTED_WITHOUT_LAYER_TYPES = {
    "sliding_window": "sliding-window attention",
    "attention_chunk_size": "chunked attention",
}


def _check_model(model: Any) -> None:
    if not hasattr(model, "set_attn_implementation"):
        raise TypeError(f"model must be a Transformers model; got {type(model).__name__}.")
    config = model.config.get_text_config(decoder=True)
    kinds = set(getattr(config, "layer_types", None) or ())
    settings = _UNSUPPORTED | ({} if kinds else _UNSUPPORTED_WITHOUT_LAYER_TYPES)
    reasons = [
        f"{feature} ({name})"
        for name, feature in settings.items()
        if getattr(config, name, None) or getattr(model.config, name, None)
    ]
    for kind in sorted(kinds - {"full_attention"}):
        reasons.append("sliding-window attention" if kind == "sliding_attention" else f"{kind} layers")
    # Some causal models have this flag too, and ignore it.
    if not getattr(config, "is_decoder", True) and not any(
        getattr(part, "is_causal", 0) for part in model.modules()
    ):
        reasons.append("attention in both directions (is_decoder=False)")
    if not reasons and not model.is_backend_compatible():
        reasons.append("attention code that Transformers cannot replace")
    if reasons:
        from ._cache import refusal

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
    backend: Backend | None = None,
) -> "SparseCache":
    """Return a cache with which ``model.generate`` attends to few tokens at each decoding step.

    The prompt is attended to densely, and no token is ever dropped. The options are those of
    ``PQIndex.build`` and ``PQIndex.select``, with ``rerank_keys`` a flag. It is for inference only.

    The model's attention implementation becomes one that knows this cache. With any other cache, or
    none, that runs eager attention if the model did, and otherwise SDPA.

    Args:
        capacity: The tokens that it holds before it first grows.
        max_cache_len: Makes it static, so that ``generate`` can compile the decoding step.

    Raises:
        ValueError: The model has sliding-window attention, soft-capping or another unsupported feature.
            One that shows only in the model's code, such as attending twice, is refused by the first step.
    """
    from . import _attention, _cache, _cache_layer, _longrope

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
    )
    if not options.budget:
        raise ValueError("top_k, sink and window must not all be 0.")
    _attention.install(model)
    cache = _cache.SparseCache(config, options, type(model).__name__)
    _longrope.keep_cache(model, cache)
    return cache
