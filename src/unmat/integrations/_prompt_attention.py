"""Dense attention of a prompt's chunk over a long cache, in little more memory than one layer of that.

Under a mask, the stock code repeats the keys for each query head, and eager attention builds all the logits.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_compat import flash_attention

_MOST_LOGITS = 2**29


def suits_flash(query: Tensor, keys: Tensor) -> bool:
    """Say whether PyTorch's FlashAttention takes them."""
    is_half = query.dtype is keys.dtype and query.dtype in (torch.float16, torch.bfloat16)
    if not (query.is_cuda and is_half and query.shape[3] % 8 == 0 and query.shape[3] <= 256):
        return False
    return (
        torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device)[0] >= 8
    )


def by_flash(
    query: Tensor, keys: Tensor, values: Tensor, paddings: Sequence[int], scale: float | None
) -> Tensor:
    """Return causal attention [B, n, H, D] of the last tokens, over all but each row's first ``paddings``.

    The public function lines its causal mask up with the first key, and this one with the last.
    """
    (batch, heads, tokens, dimensions), length = query.shape, keys.shape[2]
    output = query.new_zeros(batch, tokens, heads, dimensions)
    for row, padding in enumerate(list(paddings) * (batch // len(paddings))):
        if real := min(tokens, length - padding):
            own = query[row, None, :, -real:], keys[row, None, :, padding:], values[row, None, :, padding:]
            output[row, -real:] = flash_attention(*own, 0.0, True, scale=scale)[0][0].transpose(0, 1)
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
