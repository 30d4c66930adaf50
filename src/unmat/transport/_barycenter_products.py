"""The barycenter's rounds as two products with exp(−C / ε), while float64 has the range for that."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ._barycenter_reference import Solution
from ._problem import ACCELERATED, Settings
from ._tiles import exponentiate_

GOES_ON, ENDS, OUT_OF_RANGE = range(3)
_ROUNDS_PER_WAIT = 4


class Scalings(NamedTuple):
    """What the steps work on, in contiguous float64. A problem's result stays from its outcome on."""

    histograms: Tensor  # [B, S, N]
    weights: Tensor  # [B, S]
    rows: Tensor  # [B, S, N]: a product's sums, and then the scalings for the next product, over the greatest
    columns: Tensor
    tops: Tensor  # [B, S]: the log of that greatest
    potentials: Tensor  # [B, S, N]
    push: Tensor
    pull: Tensor
    centres: Tensor  # [B, N]
    progress: Tensor  # [B, 4]: the outcome, the error, the last one, and whether there is a push


def product(left: Tensor, right: Tensor, out: Tensor) -> Callable[[], object]:
    """Return the call that multiplies them."""
    return functools.partial(torch.mm, left, right, out=out)


class Steps(NamedTuple):
    """A backend's work between the products."""

    scale_rows: Callable[[], None]
    end_round: Callable[[float], None]  # takes the tolerance
    product: Callable[[Tensor, Tensor, Tensor], Callable[[], object]] = product


def by_products(
    bind: Callable[[Scalings, bool], Steps],
    cost: Tensor,
    histograms: Tensor,
    weights: Tensor,
    settings: Settings,
) -> Solution | None:
    """Return None if a sum leaves the range."""
    (batch, count, n), kernel = histograms.shape, cost.double().neg()
    exponentiate_(kernel[None], settings.epsilon)
    rows, columns, potentials, push, pull = histograms.new_zeros(5, batch, count, n)
    tops, centres, progress = (
        torch.zeros_like(weights),
        weights.new_zeros(batch, n),
        weights.new_zeros(batch, 4),
    )
    progress[:, 2] = math.inf
    state = Scalings(
        histograms, weights, rows, columns.fill_(1), tops, potentials, push, pull, centres, progress
    )
    steps, rows, columns = bind(state, settings.update == ACCELERATED), rows.view(-1, n), columns.view(-1, n)
    sum_rows, sum_columns = steps.product(columns, kernel.T, rows), steps.product(rows, kernel, columns)
    outcomes, tolerance = progress[:, 0], -1.0 if settings.tolerance is None else settings.tolerance
    for at in range(1, settings.max_iterations + 2):
        sum_rows()
        steps.scale_rows()
        sum_columns()
        steps.end_round(math.inf if at > settings.max_iterations else tolerance)
        if (cost.is_cpu or at % _ROUNDS_PER_WAIT == 0) and GOES_ON not in outcomes.tolist():
            break
    if OUT_OF_RANGE in outcomes.tolist():
        return None
    return centres / centres.sum(1, keepdim=True), potentials.clone(), progress[:, 1].clone()
