"""What ``screen_triton.py`` finds, by PyTorch in float32 tiles, for a GPU that cannot run it."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.costs import TILE_ELEMENTS
from ..._runtime import product_dtype, without_autocast


def screen_in_tiles(
    x: Tensor, y: Tensor, bias: Tensor, slots: int, temperature: float, seed: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each slot's least ``x[i] · y[j] + bias[j]`` and its column, and the least that a row drops.

    A point is given as two halves that add up to it. A float32 product of the sums errs less than the Tensor
    Cores may, so the screen's bounds hold.
    """
    real, spare = product_dtype(torch.float32, x.device), -len(y) % slots
    x, y = (side.unflatten(1, (2, -1)).sum(1, dtype=real) for side in (x, y))
    y, bias = pad(y, (0, 0, 0, spare)), pad(bias, (0, spare), value=math.inf)
    generator, found = torch.Generator(x.device).manual_seed(seed), []
    for some in x.split(max(1, TILE_ELEMENTS // len(y))):
        with without_autocast(x.device):
            tile = (some @ y.T).float().add_(bias).unflatten(1, (-1, slots))
        if temperature:
            tile.add_(torch.empty_like(tile).exponential_(generator=generator).log_(), alpha=temperature)
        values, steps = tile.min(1)
        columns = steps * slots + torch.arange(slots, device=x.device)
        found.append((values, columns.int(), tile.scatter_(1, steps[:, None], math.inf).amin((1, 2))))
    values, columns, dropped = map(torch.cat, zip(*found, strict=True))
    return values, columns, dropped
