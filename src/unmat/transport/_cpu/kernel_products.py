"""The barycenter's rounds as two products with exp(−C / ε), while float64 has the range for that."""

import math

import numpy as np
import torch
from torch import Tensor

from ..._runtime.cpu import jit
from .._annealing import OVERSHOOT, judge_round
from .._barycenter_reference import Solution
from .._problem import ACCELERATED, Settings
from .._tiles import exponentiate_
from .rounds import Array

assert OVERSHOOT == 0.8
_LEAST_SUM = 2.0**-820  # The kernel has dropped terms below 2**-900, and no scaling is above 1.
_GOES_ON, _ENDS, _OUT_OF_RANGE = range(3)


@jit
def _scale_rows(histograms: Array, sums: Array, tops: Array) -> bool:
    """Turn the rows' sums into their scalings, over the greatest. Returns False if one has lost digits."""
    for s in range(len(sums)):
        row, greatest = sums[s], 0.0
        for i in range(len(row)):
            if histograms[s, i] != 0 and not row[i] > _LEAST_SUM:
                return False
            row[i] = histograms[s, i] / row[i] if histograms[s, i] != 0 else 0
            greatest = max(greatest, row[i])
        row /= greatest
        tops[s] = math.log(greatest) - tops[s]
    return True


@jit
def _step(
    state: Array,
    weights: Array,
    tops: Array,
    centre: Array,
    progress: Array,
    tolerance: float,
    accelerates: bool,
) -> int:
    """End a round from the columns' sums, which become the next one's scalings."""
    sums, potentials, push, pull = state[0], state[1], state[2], state[3]
    count, n = sums.shape
    errors, slope = np.zeros(count), 0.0
    for j in range(n):
        log_centre, farthest = 0.0, 1.0
        for s in range(count):
            if not sums[s, j] > _LEAST_SUM:
                return _OUT_OF_RANGE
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
    error, last_error, was_pushed = errors.max(), progress[1], progress[2] > 0
    progress[0] = error
    if not error > tolerance:
        return _ENDS
    is_setback, is_slow = judge_round(error, last_error, was_pushed)
    progress[1], progress[2] = last_error if is_setback else error, accelerates and is_slow and slope > 0
    for s in range(count):
        for j in range(n):
            last_push, push[s, j] = (
                push[s, j],
                push[s, j] + (1 + OVERSHOOT) * pull[s, j] if progress[2] else 0,
            )
            potentials[s, j] = potentials[s, j] - last_push if is_setback else sums[s, j] + push[s, j]
        tops[s] = potentials[s].max()
        for j in range(n):
            sums[s, j] = math.exp(potentials[s, j] - tops[s])
    return _GOES_ON


def barycenter_by_products(
    cost: Tensor, histograms: Tensor, weights: Tensor, settings: Settings
) -> Solution | None:
    """Return None if a sum leaves the range."""
    (batch, count, n), kernel = histograms.shape, cost.double().neg()
    exponentiate_(kernel[None], settings.epsilon)
    state, rows, centres = np.zeros((batch, 4, count, n)), np.empty((count, n)), np.empty((batch, n))
    progress, turned = np.full((batch, 3), [0, math.inf, 0]), kernel.T
    for at, (own, shares) in enumerate(zip(histograms.numpy(), weights.numpy(), strict=True)):
        tops, of_rows, of_columns = (
            np.zeros(count),
            torch.from_numpy(rows),
            torch.from_numpy(state[at, 0]).fill_(1),
        )
        parts = state[at], shares, tops, centres[at], progress[at]
        for rounds_left in range(settings.max_iterations, -1, -1):
            torch.mm(of_columns, turned, out=of_rows)
            if not _scale_rows(own, rows, tops):
                return None
            torch.mm(of_rows, kernel, out=of_columns)
            tolerance = (
                math.inf if not rounds_left else -1.0 if settings.tolerance is None else settings.tolerance
            )
            if outcome := _step(*parts, tolerance, settings.update == ACCELERATED):
                break
        if outcome == _OUT_OF_RANGE:
            return None
    found = centres / centres.sum(1, keepdims=True), state[:, 1].copy(), progress[:, 0].copy()
    return tuple(map(torch.from_numpy, found))  # type: ignore[return-value]
