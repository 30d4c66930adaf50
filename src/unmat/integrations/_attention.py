"""The attention implementations that know a ``SparseCache``, and are the stock ones without it."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from .._runtime import is_capturing, uncompiled
from .._runtime.torch_compat import assert_async
from ..attention._internal import Logits
from . import _masks, _prompt_attention
from ._cache import IMPLEMENTATIONS, SparseCache, Step, refusal
from ._cache_layer import SparseLayer

Attention = Callable[..., tuple[Tensor, Tensor | None]]


def _stock_eager(module: nn.Module, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    """Each model has its own."""
    return sys.modules[type(module).__module__].eager_attention_forward(module, *arguments, **options)


def _follow_mask(cache: SparseCache, layer_idx: int, mask: Tensor | None, tokens: int) -> _masks.Verdict:
    """Fit a layer's index to the mask of a step of so many tokens."""
    layer, is_first = cache.layers[layer_idx], layer_idx == cache.sparse_numbers[0]
    if is_compiling() or is_capturing(layer.device):
        if is_first:
            assert_async(_masks.compare(mask, layer).all(), _masks.UNFOLLOWABLE)
        return _masks.Verdict(tokens == 1)
    # Comparing waits for the device, so the layers that are given the same mask share one answer.
    known = () if is_first else cache.verdicts
    verdict = next((verdict for other, verdict in known if other is mask), None)
    if verdict is None:
        verdict, had_agreed = _masks.follow(mask, layer, tokens)
        known = (*known[-1:], (mask, verdict)) if had_agreed else known
    cache.verdicts = () if layer_idx == cache.sparse_numbers[-1] else known  # A prompt's mask is large.
    return verdict


def _logits(stock: Attention, query: Tensor, options: Any) -> Logits:
    """SDPA has neither soft-capping nor sinks, and Transformers ignores or refuses them there."""
    scale = options.get("scaling")
    scale = query.shape[3] ** -0.5 if scale is None else float(scale)
    if stock is sdpa_attention_forward:
        return Logits(scale)
    sinks = options.get("s_aux")
    return Logits(scale, options.get("softcap"), None if sinks is None else sinks.detach())


def _dense(
    stock: Attention,
    module: nn.Module,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    options: Any,
    layer: SparseLayer,
    verdict: _masks.Verdict,
) -> tuple[Tensor, Tensor | None]:
    mask = None if mask is None else mask[..., : keys.shape[2]]
    if mask is None or not layer.options.saves_memory:
        return stock(module, query, keys, values, mask, **options)
    if verdict.paddings and stock is sdpa_attention_forward and _prompt_attention.suits_flash(query, keys):
        return _prompt_attention.by_flash(query, keys, values, verdict.paddings, options.get("scaling")), None
    return _prompt_attention.in_tiles(
        lambda some, own: stock(module, some, keys, values, own, **options), query, mask
    )


@uncompiled
def _longer_step(
    stock: Attention,
    module: nn.Module,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    options: Any,
    cache: SparseCache,
    layer_idx: int,
) -> tuple[Tensor, Tensor | None]:
    """Take a step of several tokens, or one that has to be dense."""
    layer, tokens, verdict = cache.layers[layer_idx], keys.shape[2], _masks.Verdict(False)
    layer.check_room(int(layer.length) + tokens)
    if int(layer.length):  # The next step may be compiled, and could not mend the index.
        layer.check_suits(keys)
        verdict = _follow_mask(cache, layer_idx, mask, tokens)
    real = _masks.real_tokens(mask, layer, tokens)
    if verdict.is_listable and layer.is_sparse_for(tokens):
        return layer.decode_each(query, keys, values, real, _logits(stock, query, options)), None
    keys, values = layer.extend(keys, values, real)
    output = _dense(stock, module, query, keys, values, mask, options, layer, verdict)
    del keys, values  # The next layer's take their place, and cross the bus during the MLP between the two.
    if later := [number for number in cache.sparse_numbers if number > layer_idx]:
        cache.layers[later[0]].prefetch(tokens)
    return output


def _attend(
    stock: Attention,
    module: nn.Module,
    query: Tensor,
    step: Any,
    values: Tensor,
    mask: Tensor | None,
    options: Any,
) -> tuple[Tensor, Tensor | None]:
    if not isinstance(step, Step):
        return stock(module, query, step, values, mask, **options)
    cache, layer_idx, keys, values = step.take()
    if options.get("position_bias") is not None:
        raise refusal(cache.model_name, "attention that uses position_bias")
    layer = cache.layers[layer_idx]
    if query.shape[2] == 1 and layer.is_sparse_for(1):
        layer.check_suits(keys)
        if _follow_mask(cache, layer_idx, mask, 1).is_listable:
            real = _masks.real_tokens(mask, layer, 1)
            return layer.decode(query, keys, values, real, _logits(stock, query, options)), None
    return _longer_step(stock, module, query, keys, values, mask, options, cache, layer_idx)


def _over_sdpa(
    module: nn.Module, query: Tensor, key: Any, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    return _attend(sdpa_attention_forward, module, query, key, value, attention_mask, options)


def _over_eager(
    module: nn.Module, query: Tensor, key: Any, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    return _attend(_stock_eager, module, query, key, value, attention_mask, options)


# Without a mask function of the same name, Transformers would pass no mask, and padding would be attended to.
for _name, _attention, _mask in (("sdpa", _over_sdpa, sdpa_mask), ("eager", _over_eager, eager_mask)):
    AttentionInterface.register(IMPLEMENTATIONS[_name], _attention)
    AttentionMaskInterface.register(IMPLEMENTATIONS[_name], _mask)


def install(model: Any) -> None:
    """Give the model the implementation that matches its own."""
    config = model.config.get_text_config(decoder=True)
    if config._attn_implementation not in IMPLEMENTATIONS.values():
        # FlashAttention and its kin apply soft-capping and sinks, which of the two only eager attention does.
        needs_eager = getattr(config, "attn_logit_softcapping", None) or not getattr(
            model, "_supports_sdpa", True
        )
        nearest = IMPLEMENTATIONS["eager" if needs_eager else "sdpa"]
        model.set_attn_implementation(IMPLEMENTATIONS.get(config._attn_implementation, nearest))
