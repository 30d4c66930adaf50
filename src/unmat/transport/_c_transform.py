"""The c-transform of chosen lines: the potential that a line would have, whatever its own weight.

It serves where the solver's own potentials do not: at lines of weight 0, which it skips, and at an ε so
large that its sums of exponentials round the costs away.
"""

import math

import torch
from torch import Tensor

from ._coupling import Coupling, Field, Transform, field_tile
from ._problem import COLUMNS, ROWS, Problem
from ._tiles import Tiles, over_tile


def c_transform(
    coupling: Coupling, side: int, chosen: Tensor, potentials: Tensor, field: Field | None = None
) -> Transform:
    """Transform the other side's ``potentials``, for the lines that ``chosen`` [B, lines or 1] marks."""
    first, second, a, b, scales = coupling.problem
    if side == COLUMNS:
        first, second = (first.mT, None) if second is None else (second, first)
        a, b, field = b, a, None if field is None else field.transposed()
    lines = Problem(first, second, a, b, scales)
    chosen = chosen.expand(first.shape[:2])
    if coupling.transform_kernel and coupling.shards.is_alone:
        return coupling.transform_kernel(lines, coupling.settings, chosen, potentials, field)
    return _by_tiles(coupling, side, lines, chosen, potentials, field)


def _by_tiles(
    coupling: Coupling, side: int, lines: Problem, chosen: Tensor, potentials: Tensor, field: Field | None
) -> Transform:
    minima, means = potentials.new_zeros(2, *chosen.shape)
    if chosen.is_meta or not chosen.any():
        return Transform(minima, means)
    # Each problem's chosen lines come first, so that the work is that of the problem with the most.
    places = chosen.byte().argsort(dim=1, descending=True, stable=True)[:, : int(chosen.sum(1).max())]
    problems = torch.arange(len(places), device=places.device)[:, None]
    weights, epsilon = coupling.weights[1 - side], coupling.epsilon
    some = Problem(
        lines.first[problems, places], lines.second, weights.new_ones(places.shape), weights, lines.scales
    )
    field = None if field is None else field.of_rows(problems, places)

    tops = weights.new_full(places.shape, torch.finfo(torch.float64).min)
    totals, shortfalls, weighted = weights.new_zeros(3, *places.shape)
    potentials = potentials.masked_fill((weights == 0) | (potentials == math.inf), -math.inf)
    for window, costs in Tiles(some, coupling.settings).over(ROWS):
        values, shares = potentials[window[0], None] - costs, weights[window[0], None]
        tops[window] = tops[window].maximum(values.amax(2))
        exponents = values.sub_(tops[window][:, :, None]).div_(over_tile(epsilon, window))
        terms = (exponents == 0).double() if coupling.settings.quadratic else shares * exponents.exp()
        totals[window], shortfalls[window] = terms.sum(2), (shares * exponents.expm1_()).sum(2)
        if field is not None:
            weighted[window] = field_tile(field, window, costs).masked_fill_(terms == 0, 0).mul_(terms).sum(2)

    masses = weights.sum(1, keepdim=True).expand_as(totals)
    if side == COLUMNS and not coupling.shards.is_alone:
        own_tops, tops = tops, coupling.shards.greatest(tops.nan_to_num(0))
        drop = (own_tops - tops) / epsilon
        shrink = drop.exp()
        parts = totals * shrink, shortfalls * shrink + masses * drop.expm1(), weighted * shrink, masses
        totals, shortfalls, weighted, masses = coupling.shards.total(torch.stack(parts))
    if not coupling.settings.quadratic:
        logs = torch.where(2 * totals > masses, (shortfalls / masses).log1p(), (totals / masses).log())
        tops += epsilon * logs
    is_alone = (totals == 0) & ~tops.isnan() | (masses == 0)
    minima.scatter_(1, places, torch.where(is_alone, math.inf, -tops))
    means.scatter_(1, places, torch.where(is_alone, 0, weighted / totals))
    return Transform(minima, means)
