"""Dense attention of a prompt's chunk over a long cache, in little more memory than one layer of that.

Under a mask, the stock code repeats the keys for each query head, and eager attention builds all the logits.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_compat import cudnn_attention, flash_attention

_MOST_LOGITS = 2**29
_LEAST_PAIRS_FOR_CUDNN = 2**26  # of a query and a key: it plans each shape anew.


def suits_flash(query: Tensor, keys: Tensor) -> bool:
    """Say whether PyTorch's FlashAttention takes them."""
    is_half = query.dtype is keys.dtype and query.dtype in (torch.float16, torch.bfloat16)
    if not (query.is_cuda and is_half and query.shape[3] % 8 == 0 and query.shape[3] <= 256):
        return False
    return (
        torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device)[0] >= 8
    )


def _causal(query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
    """The public function lines its causal mask up with the first key, and FlashAttention's with the last.

    cuDNN is twice as quick on Hopper, but has the public mask, so it takes past and new keys apart.
    """
    tokens, cuda = query.shape[2], torch.backends.cuda
    past = keys[:, :, :-tokens], values[:, :, :-tokens]
    if (
        tokens * past[0].shape[2] < _LEAST_PAIRS_FOR_CUDNN
        or torch.cuda.get_device_capability(query.device)[0] < 9
        or not cuda.can_use_cudnn_attention(cuda.SDPAParams(query, *past, None, 0.0, False, True))
    ):
        return flash_attention(query, keys, values, 0.0, True, scale=scale)[0]
    new = [part[:, :, -tokens:].contiguous() for part in (keys, values)]  # so that one plan serves all chunks
    of_new, log_new = cudnn_attention(query, *new, None, True, 0.0, True, scale=scale)[:2]
    of_past, log_past = cudnn_attention(query, *past, None, True, scale=scale)[:2]
    share = (log_past - log_new).sigmoid().view(*query.shape[:3], 1)
    return (of_new * (1 - share)).addcmul_(of_past, share)


def by_flash(
    query: Tensor, keys: Tensor, values: Tensor, paddings: Sequence[int], scale: float | None
) -> Tensor:
    """Return causal attention [B, n, H, D] of the last tokens, over all but each row's first ``paddings``."""
    (batch, heads, tokens, dimensions), length = query.shape, keys.shape[2]
    output = query.new_zeros(batch, tokens, heads, dimensions)
    for row, padding in enumerate(list(paddings) * (batch // len(paddings))):
        if real := min(tokens, length - padding):
            own = query[row, None, :, -real:], keys[row, None, :, padding:], values[row, None, :, padding:]
            output[row, -real:] = _causal(*own, scale)[0].transpose(0, 1)
    return output


def in_tiles(
    attend: Callable[[Tensor, Tensor], Any], query: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Call ``attend(query, mask)`` on as many queries at a time as keep its logits small."""
    batch, heads, tokens, _ = query.shape
    height = max(1, _MOST_LOGITS // (batch * heads * mask.shape[3]))
    if height >= tokens:
        return attend(query, mask)
    tiles = zip(query.split(height, 2), mask.expand(-1, -1, tokens, -1).split(height, 2), strict=True)
    return torch.cat([attend(*tile)[0] for tile in tiles], 1), None
