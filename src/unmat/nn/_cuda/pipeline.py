"""What the launches of a sketched layer's kernels share, as ``pipeline.cuh`` is for the kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch

TILE, WARP_ROWS = 64, 16
TILE_BYTES = 2 * TILE * TILE
Products = Callable[[int, int, int, int, int], None]  # Takes the addresses of x, A, B, the bias and y.


class Sizes(NamedTuple):
    """Of the two products."""

    rows: int
    inputs: int
    width: int
    outputs: int
    dtype: torch.dtype
    device: torch.device


def blocks_at_once(cluster: int, multiprocessors: int) -> int:
    """Return how many blocks can have a multiprocessor each.

    A cluster lies within one group of 16 or 18 multiprocessors, so large ones cannot cover them all.
    """
    return multiprocessors if cluster <= 2 else multiprocessors * 9 // 10
