"""Keeps a layer's index to the tokens that the attention mask shows, which can change at any step."""

import torch
from torch import Tensor

from ._cache_layer import SparseLayer

_HIDDEN = -1e4  # the mildest of the numbers that additive masks use for it

UNFOLLOWABLE = (
    "sparse_cache cannot follow this attention mask in a compiled or captured step: it hides or shows other "
    "cached tokens than the last step's did, or has biases, or differs between heads. "
    "Run this step uncompiled."
)


def _shown(entries: Tensor) -> Tensor:
    return entries if entries.dtype is torch.bool else entries > _HIDDEN


def real_tokens(mask: Tensor | None, layer: SparseLayer, tokens: int) -> Tensor | None:
    """Return which of the new tokens the last of them may attend to."""
    if mask is None:
        return None
    if layer.options.static:
        return _shown(mask[:, 0, -1].index_select(1, torch.arange(tokens, device=mask.device) + layer.length))
    return _shown(mask[:, 0, -1, layer.length : layer.length + tokens])


def compare(mask: Tensor | None, layer: SparseLayer) -> Tensor:
    """Return two flags: the last query's mask only shows and hides, alike for all heads; the index has just
    the cached tokens that it shows.
    """
    assert layer.index is not None
    state = layer.index._state
    if mask is None:
        agrees = (state.is_real().sum(1) == layer.length).all()
        return torch.stack([torch.ones_like(agrees), agrees])
    entries = mask[:, :, -1]
    shown, width = _shown(entries), entries.shape[2]
    plain = shown == shown[:, :1]
    if entries.dtype is not torch.bool:
        plain = plain & (shown == (entries == 0))
    cached = torch.arange(width, device=mask.device) < layer.length
    indexed = state.mask(max(width, layer.index.capacity))[:, :width]
    return torch.stack([plain.all(), ((shown[:, 0] & cached) == indexed).all()])


def reindex(mask: Tensor | None, layer: SparseLayer) -> None:
    """Code the cached tokens that the last query may attend to, and no others."""
    assert layer.index is not None
    length = int(layer.length)
    layer.index.crop(0)
    shown = None if mask is None else _shown(mask[:, 0, -1, :length])
    layer.index.append(layer.keys[:, :, :length], mask=shown)
