"""The work between the barycenter's products, as ``_cuda/barycenter_steps.cu`` does it."""

import functools
import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from ..._runtime.cpu import jit
from .._annealing import OVERSHOOT, judge_round
from .._barycenter_products import ENDS, GOES_ON, OUT_OF_RANGE, Scalings, Steps, product
from .rounds import Array

assert (OVERSHOOT, GOES_ON, ENDS, OUT_OF_RANGE) == (0.8, 0, 1, 2)
_LEAST_SUM = 2.0**-820  # The kernel has dropped terms below 2**-900, and no scaling is above 1.
_MOST_SMALL_TERMS = 1 << 16  # of a product, for which BLAS takes longer to start than to work


@jit
def _scale_rows(histograms: Array, rows: Array, tops: Array, progress: Array) -> None:
    batch, count, n = rows.shape
    for job in range(batch * count):
        at, s = divmod(job, count)
        own, row, greatest = histograms[at, s], rows[at, s], 0.0
        if progress[at, 0] != GOES_ON:
            row[:] = 0  # or the products would go on to overflow, or to slow denormals
            continue
        for i in range(n):
            if own[i] != 0 and not row[i] > _LEAST_SUM:
                progress[at, 0] = OUT_OF_RANGE
            row[i] = own[i] / row[i] if own[i] != 0 else 0
            greatest = max(greatest, row[i])
        for i in range(n):
            row[i] /= greatest
        tops[at, s] = math.log(greatest) - tops[at, s]


@jit
def _end_round(
    weights: Array, sums: Array, tops: Array, potentials: Array, push: Array, pull: Array, centre: Array,
    progress: Array, accelerates: bool, tolerance: float,
) -> int:  # fmt: skip
    (count, n), errors, slope = sums.shape, np.zeros(len(sums)), 0.0
    for j in range(n):
        log_centre, farthest = 0.0, 1.0
        for s in range(count):
            if not sums[s, j] > _LEAST_SUM:
                return OUT_OF_RANGE
            sums[s, j] = math.log(sums[s, j]) + tops[s]
            log_centre += weights[s] * sums[s, j]
        centre[j] = math.exp(log_centre)
        for s in range(count):
            errors[s] += abs(math.exp(potentials[s, j] + sums[s, j]) - centre[j])
            sums[s, j] = log_centre - sums[s, j]
            farthest = max(farthest, abs(sums[s, j] - potentials[s, j]))
        for s in range(count):
            pull[s, j] = (sums[s, j] - potentials[s, j]) / farthest
            slope += weights[s] * centre[j] * pull[s, j] * (push[s, j] + pull[s, j])
    progress[1] = error = errors.max()
    if not error > tolerance:
        return ENDS
    is_setback, is_slow = judge_round(error, progress[2], progress[3] > 0)
    progress[2], progress[3] = progress[2] if is_setback else error, accelerates and is_slow and slope > 0
    for s in range(count):
        for j in range(n):
            last_push, push[s, j] = (
                push[s, j],
                push[s, j] + (1 + OVERSHOOT) * pull[s, j] if progress[3] else 0,
            )
            potentials[s, j] = potentials[s, j] - last_push if is_setback else sums[s, j] + push[s, j]
        tops[s] = potentials[s].max()
        for j in range(n):
            sums[s, j] = math.exp(potentials[s, j] - tops[s])
    return GOES_ON


@jit
def _end_rounds(
    weights: Array, sums: Array, tops: Array, potentials: Array, push: Array, pull: Array, centres: Array,
    progress: Array, accelerates: bool, tolerance: float,
) -> None:  # fmt: skip
    for at in range(len(sums)):
        if progress[at, 0] == GOES_ON:
            progress[at, 0] = _end_round(
                weights[at], sums[at], tops[at], potentials[at], push[at], pull[at], centres[at],
                progress[at], accelerates, tolerance,
            )  # fmt: skip


@functools.partial(jit, fastmath={"contract"})
def _multiply(left: Array, right: Array, out: Array) -> None:
    out[:] = 0
    for s in range(len(left)):
        sums = out[s]
        for i in range(len(right)):
            factor, row = left[s, i], right[i]
            for j in range(len(row)):
                sums[j] += factor * row[j]


def _product(left: Tensor, right: Tensor, out: Tensor) -> Callable[[], object]:
    if len(left) * right.numel() > _MOST_SMALL_TERMS:
        return product(left, right, out)
    return functools.partial(_multiply, left.numpy(), right.contiguous().numpy(), out.numpy())


def bind(state: Scalings, accelerates: bool) -> Steps:
    """Return the steps for this state."""
    histograms, weights, rows, columns, tops, *rest = (part.numpy() for part in state)
    return Steps(
        functools.partial(_scale_rows, histograms, rows, tops, rest[-1]),
        functools.partial(_end_rounds, weights, columns, tops, *rest, accelerates),
        _product,
    )
