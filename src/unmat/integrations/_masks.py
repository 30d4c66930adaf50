"""Keeps a layer's index to the tokens that the attention mask shows, which can change at any step."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._cache_layer import FEW_TOKENS, SparseLayer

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


def _is_causal(mask: Tensor, length: int) -> Tensor:
    """Say whether each of several queries is shown what the last is, up to its own token, and no more."""
    tokens = mask.shape[2]
    shown = _shown(entries := mask[..., : length + tokens])
    last = shown[:, :1, -1:]
    is_causal = (shown[..., :length] == last[..., :length]).all()
    is_causal &= (shown[..., length:] == last[..., length:].expand(-1, -1, tokens, -1).tril()).all()
    return is_causal if mask.dtype is torch.bool else is_causal & (shown == (entries == 0)).all()


class Verdict(NamedTuple):
    """What a step's mask is like."""

    is_listable: bool  # Lists of the index's tokens can express it.
    paddings: list[int] | None = None  # of each row, if it is also long, and hides only tokens at the start


def follow(mask: Tensor | None, layer: SparseLayer, tokens: int) -> tuple[Verdict, bool]:
    """Fit the layer's index to the mask. Also says whether it did fit, as the other layers' then do."""
    is_plain, agrees = compare(mask, layer).tolist()
    if not agrees:
        reindex(mask, layer)
    if tokens == 1 or not is_plain:
        return Verdict(is_plain), agrees
    length = int(layer.length)
    if mask is None or not _is_causal(mask, length):
        return Verdict(False), agrees
    shown = _shown(mask[:, 0, -1, : length + tokens])
    is_left_padded = tokens > FEW_TOKENS and bool((shown[:, 1:] >= shown[:, :-1]).all())
    return Verdict(True, (~shown).sum(1).tolist() if is_left_padded else None), agrees


def reindex(mask: Tensor | None, layer: SparseLayer) -> None:
    """Code the cached tokens that the last query may attend to, and no others."""
    assert layer.index is not None
    length = int(layer.length)
    layer.index.crop(0)
    shown = None if mask is None else _shown(mask[:, 0, -1, :length])
    layer.index.append(layer.tokens.read(length)[0], mask=shown)
