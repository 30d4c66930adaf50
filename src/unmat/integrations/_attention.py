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
from . import _masks
from ._cache import IMPLEMENTATIONS, SparseCache, Step, refusal

Attention = Callable[..., tuple[Tensor, Tensor | None]]

# Arguments with which a model asks for attention of another kind, whatever its config said.
_UNSUPPORTED = ("sliding_window", "softcap", "s_aux", "position_bias")


def _stock_eager(module: nn.Module, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    """Each model has its own."""
    return sys.modules[type(module).__module__].eager_attention_forward(module, *arguments, **options)


def _follow_mask(cache: SparseCache, layer_idx: int, mask: Tensor | None) -> bool:
    """Fit a layer's index to the mask, and say whether a list of tokens can express that mask."""
    layer = cache.layers[layer_idx]
    if is_compiling() or is_capturing(layer.device):
        if layer_idx == 0:
            assert_async(_masks.compare(mask, layer).all(), _masks.UNFOLLOWABLE)
        return True
    # Comparing waits for the device, so the layers that are given the same mask share one answer.
    if layer_idx == 0:
        cache.followed_masks = ()
    if any(mask is followed for followed in cache.followed_masks):
        return True
    is_plain, agrees = _masks.compare(mask, layer).tolist()
    if not agrees:
        _masks.reindex(mask, layer)
    elif is_plain and (mask is None or mask.shape[2] == 1):  # A prompt's is too large to keep.
        cache.followed_masks = (mask,)
    return is_plain


@uncompiled
def _dense_step(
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
    layer = cache.layers[layer_idx]
    layer.check_room(int(layer.length) + keys.shape[2])
    if int(layer.length):  # The next step may be compiled, and could not mend the index.
        layer.check_suits(keys)
        _follow_mask(cache, layer_idx, mask)
    length = layer.store(keys, values, _masks.real_tokens(mask, layer, keys.shape[2]))
    if length > keys.shape[2]:
        keys, values = layer.keys[:, :, :length], layer.values[:, :, :length]
    return stock(module, query, keys, values, None if mask is None else mask[..., :length], **options)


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
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise refusal(cache.model_name, f"attention that uses {name}")
    layer = cache.layers[layer_idx]
    if layer.is_sparse_for(query.shape[2]):
        layer.check_suits(keys)
        if _follow_mask(cache, layer_idx, mask):
            real = _masks.real_tokens(mask, layer, 1)
            return layer.decode(query, keys, values, real, options.get("scaling")), None
    return _dense_step(stock, module, query, keys, values, mask, options, cache, layer_idx)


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
        ours = IMPLEMENTATIONS.get(config._attn_implementation, IMPLEMENTATIONS["sdpa"])
        model.set_attn_implementation(ours)
