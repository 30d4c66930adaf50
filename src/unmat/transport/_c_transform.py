"""The c-transform of chosen lines: the potential that a line would have, whatever its own weight.

It serves where the solver's own potentials do not: at lines of weight 0, which it skips, and at an ε so
large that its sums of exponentials round the costs away.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.costs import unit_vectors
from .._runtime.launch import FLOAT_TYPES
from .._runtime.memory import address
from . import _cuda_tasks as tasks
from ._coupling import Coupling, Field, field_tile
from ._problem import COLUMNS, ROWS, Problem
from ._tiles import Tiles

_METRICS = ("", "dot", "sqeuclidean", "cosine")  # as in kernels/c_transform.cu


class Transform(NamedTuple):
    """Of each chosen line [B, lines]. A line with a NaN cost has NaN, and one with no pair has inf and 0."""

    # Of cost − potential. Sinkhorn's are soft, under the other side's weights scaled to sum to 1.
    minima: Tensor
    means: Tensor  # of the field, under the share of the line's mass that each pair would get


def c_transform(
    coupling: Coupling, side: int, chosen: Tensor, potentials: Tensor, field: Field | None = None
) -> Transform:
    """Transform the other side's ``potentials``, for the lines that ``chosen`` [B, lines or 1] marks."""
    first, second, a, b = coupling.problem
    if side == COLUMNS:
        first, second = (first.mT, None) if second is None else (second, first)
        a, b, field = b, a, None if field is None else field.transposed()
    lines = Problem(first, second, a, b)
    chosen = chosen.expand(first.shape[:2])
    if coupling.implementation == "cuda" and coupling.shards.is_alone and 0 not in lines.shape:
        return _by_kernel(coupling, lines, chosen, potentials, field)
    return _by_tiles(coupling, side, lines, chosen, potentials, field)


def _by_kernel(
    coupling: Coupling, lines: Problem, chosen: Tensor, potentials: Tensor, field: Field | None
) -> Transform:
    (own, others, _, weights), (batch, count, length), settings = lines, lines.shape, coupling.settings
    if others is not None and settings.metric == "cosine":
        own, others = unit_vectors(own.double()), unit_vectors(others.double())
    if own.dtype not in FLOAT_TYPES or (others is not None and others.dtype != own.dtype):
        own, others = own.double(), None if others is None else others.double()
    minima = potentials.new_empty(batch, count)
    of_field: list[Tensor | None] = [None] * 4
    means, rank = minima, 0
    if field is not None:
        assert field.terms is not None
        factors = (None, None) if field.factors is None else (field.factors[ROWS], field.factors[COLUMNS].mT)
        parts = field.terms[COLUMNS], *factors, field.dense
        of_field = [None if part is None else part.double().contiguous() for part in parts]
        means, rank = torch.empty_like(minima), 0 if field.factors is None else field.factors[ROWS].shape[2]
    arrays = None if others is None else others.mT.contiguous(), potentials.contiguous(), weights, *of_field
    task = (
        *(chosen.data_ptr(), *chosen.stride(), own.data_ptr(), *own.stride()),
        *map(address, (*arrays, minima, means)),
        *(batch, count, length, own.shape[2], rank, _METRICS.index(settings.metric), settings.quadratic),
        *(-1 if settings.maximize else 1, 0 if field is None else field.cost, settings.epsilon),
    )
    tasks.TRANSFORM_LINES[own.dtype].launch(own.device, -(-batch * count // 4), 128, 0, task)
    return Transform(minima, means if field is None or field.terms is None else means + field.terms[ROWS])


def _by_tiles(
    coupling: Coupling, side: int, lines: Problem, chosen: Tensor, potentials: Tensor, field: Field | None
) -> Transform:
    minima, means = potentials.new_zeros(2, *chosen.shape)
    if chosen.is_meta or not chosen.any():
        return Transform(minima, means)
    # Each problem's chosen lines come first, so that the work is that of the problem with the most.
    places = chosen.byte().argsort(dim=1, descending=True, stable=True)[:, : int(chosen.sum(1).max())]
    problems = torch.arange(len(places), device=places.device)[:, None]
    weights, epsilon = coupling.weights[1 - side], coupling.settings.epsilon
    some = Problem(lines.first[problems, places], lines.second, weights.new_ones(places.shape), weights)
    field = None if field is None else field.of_rows(problems, places)

    tops = weights.new_full(places.shape, torch.finfo(torch.float64).min)
    totals, shortfalls, weighted = weights.new_zeros(3, *places.shape)
    potentials = potentials.masked_fill((weights == 0) | (potentials == math.inf), -math.inf)
    for window, costs in Tiles(some, coupling.settings).over(ROWS):
        values, shares = potentials[window[0], None] - costs, weights[window[0], None]
        tops[window] = tops[window].maximum(values.amax(2))
        exponents = values.sub_(tops[window][:, :, None]).div_(epsilon)
        terms = (exponents == 0).double() if coupling.settings.quadratic else shares * exponents.exp()
        totals[window], shortfalls[window] = terms.sum(2), (shares * exponents.expm1_()).sum(2)
        if field is not None:
            weighted[window] = field_tile(field, window, costs).masked_fill_(terms == 0, 0).mul_(terms).sum(2)

    masses = weights.sum(1, keepdim=True).expand_as(totals)
    if side == COLUMNS and not coupling.shards.is_alone:
        own_tops, tops = tops, coupling.shards.greatest(tops.nan_to_num(0))
        drop = (own_tops - tops) / epsilon
        parts = (
            totals * drop.exp(),
            shortfalls * drop.exp() + masses * drop.expm1(),
            weighted * drop.exp(),
            masses,
        )
        totals, shortfalls, weighted, masses = coupling.shards.total(torch.stack(parts))
    if not coupling.settings.quadratic:
        tops += epsilon * torch.where(
            2 * totals > masses, (shortfalls / masses).log1p(), (totals / masses).log()
        )
    is_alone = (totals == 0) & ~tops.isnan() | (masses == 0)
    minima.scatter_(1, places, torch.where(is_alone, math.inf, -tops))
    means.scatter_(1, places, torch.where(is_alone, 0, weighted / totals))
    return Transform(minima, means)
