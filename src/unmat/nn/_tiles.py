"""What the launches of a sketched layer's kernels share, as ``kernels/staged.cuh`` is for the kernels."""

TILE, WARP_ROWS = 64, 16
TILE_BYTES = 2 * TILE * TILE


def blocks_at_once(cluster: int, multiprocessors: int) -> int:
    """Return how many blocks can have a multiprocessor each.

    A cluster lies within one group of 16 or 18 multiprocessors, so large ones cannot cover them all.
    """
    return multiprocessors if cluster <= 2 else multiprocessors * 9 // 10
