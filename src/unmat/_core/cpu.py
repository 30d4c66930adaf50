"""The CPU's twin of ``kernels/distances.cu``."""

from typing import Any

from numpy.typing import NDArray

from .._runtime.cpu import jit

Array = NDArray[Any]


@jit
def finish_distances(
    tile: Array, x: Array, y: Array, x_norms: Array, y_norms: Array, cancellation: float
) -> None:
    """Turn dot products [B, N, M] into squared distances, in place."""
    for b in range(tile.shape[0]):
        for i in range(tile.shape[1]):
            for j in range(tile.shape[2]):
                norms = x_norms[b, i] + y_norms[b, j]
                distance = norms - 2 * tile[b, i, j]
                if distance < cancellation * norms:
                    distance = 0.0
                    for d in range(x.shape[2]):
                        distance += (x[b, i, d] - y[b, j, d]) ** 2
                tile[b, i, j] = distance
