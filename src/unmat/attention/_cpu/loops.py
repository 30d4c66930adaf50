"""The inner loops of the indexer and of attention, compiled by Numba."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._runtime.cpu import jit, jit_with_sums_in_any_order

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_TILE = 256  # points, whose distances to one centroid are computed side by side


@jit
def assign(points: Floats, centroids: Floats, codes: Bytes, start: int, stop: int) -> None:
    """Fill ``codes`` [R, n, m] for ``points`` [R, n, m, d], for these of the R × m problems."""
    _, tokens, subvectors, size = points.shape
    tile, distances = np.empty((size, _TILE), np.float32), np.empty(_TILE, np.float32)
    least, nearest = np.empty(_TILE, np.float32), np.empty(_TILE, np.int32)
    for problem in range(start, stop):
        row, subvector = divmod(problem, subvectors)
        for first in range(0, tokens, _TILE):
            count = min(_TILE, tokens - first)
            for at in range(count):
                least[at], nearest[at] = np.inf, 0
                for d in range(size):
                    tile[d, at] = points[row, first + at, subvector, d]
            for code in range(centroids.shape[2]):
                for at in range(count):
                    distances[at] = 0
                for d in range(size):
                    centre = centroids[row, subvector, code, d]
                    for at in range(count):
                        gap = tile[d, at] - centre
                        distances[at] += gap * gap
                for at in range(count):
                    closer = distances[at] < least[at]
                    nearest[at] = code if closer else nearest[at]
                    least[at] = distances[at] if closer else least[at]
            for at in range(count):
                codes[row, first + at, subvector] = nearest[at]


@jit
def score(
    centroids: Floats,
    packed: Bytes,
    query: Floats,
    bits: int,
    per_byte: int,
    scores: Floats,
    start: int,
    stop: int,
) -> None:
    """Fill these rows of ``scores`` [H, n], by a table of what each value of each byte adds."""
    kv_heads, subvectors, count, _ = centroids.shape
    size, width = query.shape[1] // subvectors, packed.shape[2]
    dots = np.empty(count, np.float32)
    for head in range(start, stop):
        kv_head, table = head // (len(query) // kv_heads), np.zeros((width, 256), np.float32)
        for subvector in range(subvectors):
            for code in range(count):
                dots[code] = 0
                for d in range(size):
                    dots[code] += query[head, subvector * size + d] * centroids[kv_head, subvector, code, d]
            byte, part = divmod(subvector, per_byte)
            for value in range(256):
                table[byte, value] += dots[value >> part * bits & count - 1]
        for token in range(packed.shape[1]):
            total = np.float32(0)
            for byte in range(width):
                total += table[byte, packed[kv_head, token, byte]]
            scores[head, token] = total


@jit_with_sums_in_any_order
def attend(
    query: Floats,
    keys: NDArray[Any],
    values: NDArray[Any],
    halves: Floats | None,
    tokens: NDArray[np.int64],
    weights: Floats,
    scale: float,
    softcap: float,
    sinks: Floats,
    output: Floats,
    start: int,
    stop: int,
) -> None:
    """Fill these of the B × H rows of ``output``. Half keys and values are bits, which ``halves`` translates.

    ``weights`` is like ``tokens``, with 0 for what is not listed and NaN for what is out of range.
    """
    _, heads, dimensions = query.shape
    sums, logits = np.empty(dimensions, np.float32), np.empty(tokens.shape[2], np.float32)
    for line in range(start, stop):
        row, head = divmod(line, heads)
        kv_head, peak, mass = head // (heads // keys.shape[1]), np.float32(-3.4e38), 0.0
        for at in range(tokens.shape[2]):
            if abs(weights[row, head, at]) > 0:
                token, dot = tokens[row, head, at], np.float32(0)
                for d in range(dimensions):
                    x = keys[row, kv_head, token, d]
                    dot += query[row, head, d] * (x if halves is None else halves[x])
                logits[at] = softcap * np.tanh(scale * dot / softcap) if softcap else scale * dot
                peak = logits[at] if logits[at] > peak else peak
        sums[:] = 0
        for at in range(tokens.shape[2]):
            share = weights[row, head, at]
            if abs(share) > 0:
                token, share = tokens[row, head, at], share * np.exp(logits[at] - peak)
                for d in range(dimensions):
                    x = values[row, kv_head, token, d]
                    sums[d] += share * (x if halves is None else halves[x])
            mass += share
        mass += np.exp(np.float64(sinks[head]) - peak)
        for d in range(dimensions):
            output[row, head, d] = sums[d] / mass if mass != 0 else 0
