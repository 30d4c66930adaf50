"""The family on a CPU: the reference, with compiled loops for its costly steps."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._runtime.cpu import run_in_threads
from .. import reference
from .._codec import Codec
from .._state import Logits, Selection
from . import loops


def _floats(tensor: Tensor) -> NDArray[Any]:
    return np.ascontiguousarray(tensor.float().numpy())


def assign(points: Tensor, centroids: Tensor) -> Tensor:
    codes = points.new_empty(points.shape[:4], dtype=torch.uint8)
    arrays = _floats(points.flatten(0, 1)), _floats(centroids.flatten(0, 1)), codes.flatten(0, 1).numpy()
    work = points.shape[2] * centroids.shape[3] * points.shape[4] // 16
    run_in_threads(functools.partial(loops.assign, *arrays), len(arrays[0]) * points.shape[3], work)
    return codes


def _score_codes(centroids: Tensor, packed: Tensor, query: Tensor, codec: Codec) -> Tensor:
    result = query.new_empty(len(query), packed.shape[1], dtype=torch.float32)
    arrays = _floats(centroids), np.ascontiguousarray(packed.numpy()), _floats(query)
    task = functools.partial(loops.score, *arrays, codec.bits, codec.per_byte, result.numpy())
    run_in_threads(task, len(query), packed.shape[1] * codec.width // 4)
    return result


def _best_of(scores: Tensor, count: int) -> Tensor:
    if not count:
        return scores.new_empty(len(scores), 0, dtype=torch.int64)
    floats = scores.numpy()
    bits = (floats + np.float32(0)).view(np.int32)  # which makes −0 into +0
    merits = np.where(floats == floats, bits ^ (bits >> 31 & 0x7FFFFFFF), np.int32(-(2**31)))
    threshold = np.partition(merits, -count, 1)[:, -count, None]
    taken, tied = merits > threshold, merits == threshold
    for row, missing in enumerate(count - taken.sum(1)):
        taken[row, np.flatnonzero(tied[row])[:missing]] = True
    return torch.from_numpy(np.flatnonzero(taken).reshape(-1, count) % scores.shape[1])


@functools.cache
def _every_half(dtype: torch.dtype) -> NDArray[Any]:
    """Numba has no 16-bit floats, so it looks their bits up in this."""
    return torch.arange(1 << 16, device="cpu").to(torch.uint16).view(dtype).float().numpy()


def attend(
    query: Tensor, keys: Tensor, values: Tensor, selection: Selection, weights: Tensor | None, logits: Logits
) -> Tensor:
    halves = None if keys.dtype is torch.float32 else _every_half(keys.dtype)
    cache = [(part if halves is None else part.view(torch.uint16)).numpy() for part in (keys, values)]
    tokens = selection.indices.contiguous().numpy()
    factors = reference.factors(selection, weights, keys.shape[2])
    output = query.new_empty(query.shape, dtype=torch.float32)
    sinks = np.full(query.shape[1], -np.inf, np.float32) if logits.sinks is None else _floats(logits.sinks)
    rule = logits.scale, logits.softcap or 0.0, sinks
    arguments = _floats(query), *cache, halves, tokens, _floats(factors), *rule, output.numpy()
    lines, work = query.shape[0] * query.shape[1], tokens.shape[2] * query.shape[2] // 4
    run_in_threads(functools.partial(loops.attend, *arguments), lines, work)
    return output.to(query.dtype)


append = functools.partial(reference.append, assign=assign)
scores = functools.partial(reference.scores, score_codes=_score_codes)
select = functools.partial(reference.select, score_codes=_score_codes, best_of=_best_of)
step = functools.partial(reference.step, assign=assign, select=select)
