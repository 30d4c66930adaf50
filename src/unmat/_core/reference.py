"""The shared operators in plain PyTorch."""

import torch
from torch import Tensor


def hadamard(x: Tensor) -> Tensor:
    length = x.shape[-1]
    # With the whole scale applied first, no value on the way is larger than the largest result.
    rows = x.reshape(-1, length).to(torch.promote_types(x.dtype, torch.float32)) * length**-0.5
    for level in range(length.bit_length() - 1):
        low, high = rows.unflatten(1, (-1, 2, 1 << level)).unbind(2)
        rows = torch.stack((low + high, low - high), 2).flatten(1)
    return x.new_empty(x.shape).copy_(rows.reshape(x.shape))


def squared_distances(x: Tensor, y: Tensor, x_norms: Tensor, y_norms: Tensor, share: float) -> Tensor:
    tile = torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist").square_()
    return tile.add_(0 * x_norms[:, :, None]).add_(0 * y_norms[:, None])
