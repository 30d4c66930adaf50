"""The CPU's twin of ``_cuda/distances.cu``."""

from typing import Any

from numpy.typing import NDArray

from ..._runtime.cpu import jit, jit_with_sums_in_any_order

Array = NDArray[Any]


@jit
def _expand(row: Array, norm: float, other_norms: Array, cancellation: float) -> int:
    """Return how many distances have cancelled. With no other work in it, the loop vectorises."""
    cancelled = 0
    for j in range(len(row)):
        norms = norm + other_norms[j]
        row[j] = distance = norms - 2 * row[j]
        cancelled += distance < cancellation * norms
    return cancelled


@jit_with_sums_in_any_order
def _squared_distance(x: Array, y: Array) -> float:
    distance = 0.0
    for d in range(len(x)):
        difference = x[d] - y[d]
        distance += difference * difference
    return distance


@jit
def finish_distances(
    tile: Array, x: Array, y: Array, x_norms: Array, y_norms: Array, cancellation: float
) -> None:
    """Turn dot products [B, N, M] into squared distances, in place."""
    for b in range(tile.shape[0]):
        for i in range(tile.shape[1]):
            if _expand(tile[b, i], x_norms[b, i], y_norms[b], cancellation):
                for j in range(tile.shape[2]):
                    if tile[b, i, j] < cancellation * (x_norms[b, i] + y_norms[b, j]):
                        tile[b, i, j] = _squared_distance(x[b, i], y[b, j])
