"""The objective, as the dual gives it, and its slopes in the weights.

The solver's potentials are right to a rounding of ε. Where the objective is far smaller than ε, they
are found again by c-transforms, which keep the costs' own digits.
"""

import math

import torch
from torch import Tensor

from ._c_transform import c_transform
from ._coupling import Coupling, Field
from ._problem import COLUMNS, ROWS

_SWAMPED = 2.0**-5  # an objective below this share of ε × the mass
NOISE = {torch.float32: 2.0**-16, torch.float64: 2.0**-44}  # in a potential, over ε; with room to spare
MASS_ROUNDING = 1e-6  # of float32 weights that were meant to sum to 1


def objective(coupling: Coupling) -> Tensor:
    """Return the value [B] that is minimised."""
    if coupling.objective_kernel and coupling.shards.is_alone and not coupling.settings.quadratic:
        return coupling.objective_kernel(coupling.problem, coupling.packed, coupling.settings)
    of_columns = _columns_value(coupling, coupling.potentials[COLUMNS])
    value = _rows_value(coupling) + of_columns
    if coupling.settings.quadratic or 0 in (coupling.shards.rows, coupling.problem.shape[2]):
        return value
    swamped = _is_swamped(coupling, value)
    if value.is_cpu and not swamped.any():
        return value
    # The semi-dual is at its maximum, so an error in g enters only squared.
    g = _without_noise(coupling, of_columns)
    minima = c_transform(coupling, ROWS, swamped[:, None], g).minima
    of_rows = _weighted_sum(
        coupling, ROWS, _slope(coupling, ROWS, minima, _other_mass(coupling, ROWS, swamped))
    )
    again = coupling.shards.total(of_rows) + _columns_value(coupling, g)
    return torch.where(swamped, again, value)


def objective_slopes(coupling: Coupling) -> list[Tensor]:
    """Return its gradients in ``a`` and ``b``. At a weight of 0 they are the limits from above."""
    swamped = is_swamped(coupling)
    potentials = [coupling.potentials[ROWS], coupling.potentials[COLUMNS]]
    if not coupling.settings.quadratic:
        g = _without_noise(coupling, _columns_value(coupling, potentials[COLUMNS]))
        potentials[COLUMNS] = torch.where(swamped[:, None], g, potentials[COLUMNS])
    slopes = []
    for side in (ROWS, COLUMNS):
        chosen, mass = swamped[:, None] | (coupling.weights[side] == 0), _other_mass(coupling, side, swamped)
        minima = c_transform(coupling, side, chosen, potentials[1 - side]).minima
        slopes.append(
            torch.where(chosen, _slope(coupling, side, minima, mass), _solved_slope(coupling, side))
        )
        potentials[side] = torch.where(chosen, potential_of(coupling, side, minima, mass), potentials[side])
    return slopes


def objective_slope_in_epsilon(coupling: Coupling) -> Tensor:
    """Return the regulariser's value [B]."""
    slacks = Field((coupling.finite(ROWS), coupling.finite(COLUMNS)), cost=-1)
    of_rows = coupling.totals(ROWS, True, slacks).sums / coupling.epsilon
    if coupling.settings.quadratic:
        return coupling.shards.total(of_rows.sum(1)) / 2
    a, b = coupling.weights
    return coupling.shards.total((of_rows - coupling.mass(ROWS) + a * b.sum(1, keepdim=True)).sum(1))


def is_swamped(coupling: Coupling) -> Tensor:
    """Say for each problem whether ε is so large that its potentials keep few of the costs' digits."""
    if coupling.settings.quadratic:
        return torch.zeros_like(coupling.packed[:, 0], dtype=torch.bool)
    value = _rows_value(coupling) + _columns_value(coupling, coupling.potentials[COLUMNS])
    return _is_swamped(coupling, value)


def potential_of(coupling: Coupling, side: int, minima: Tensor, mass: Tensor | None) -> Tensor:
    """Turn soft minima into potentials. ``mass`` [B, 1] is the other side's, or None for 1."""
    epsilon, relax = coupling.epsilon, coupling.settings.penalty(side)
    if mass is not None and not coupling.settings.quadratic:
        minima = minima - epsilon * mass.log()
    return minima if relax == math.inf else minima / (1 + epsilon / relax)


def _weighted_sum(coupling: Coupling, side: int, values: Tensor) -> Tensor:
    if coupling.problem.a is None and values.shape[1]:  # the same, in one operation
        return values.mean(1)
    weights = coupling.weights[side]
    return torch.where(weights == 0, 0, weights * values).sum(1)


def _conjugate(coupling: Coupling, side: int, potential: Tensor) -> Tensor:
    """Return what a potential earns under the marginal's constraint or penalty."""
    relax = coupling.settings.penalty(side)
    return potential if relax == math.inf else -relax * (-potential / relax).expm1()


def _solved_slope(coupling: Coupling, side: int) -> Tensor:
    settings, slope = coupling.settings, _conjugate(coupling, side, coupling.potentials[side])
    if settings.quadratic or (coupling.problem.a is None and settings.relax is None):
        return slope
    other_mass = coupling.joined(side, coupling.weights[1 - side].sum(1, keepdim=True))
    return slope - coupling.epsilon * (coupling.kept_share(side) - other_mass)


def _slope(coupling: Coupling, side: int, minima: Tensor, mass: Tensor | None) -> Tensor:
    """Return ``_solved_slope`` from soft minima, with no two terms of ε's size that cancel."""
    epsilon, relax = coupling.epsilon, coupling.settings.penalty(side)
    if coupling.settings.quadratic or (relax == math.inf and mass is None):
        return minima
    mass = minima.new_ones(1) if mass is None else mass
    if relax == math.inf:
        return minima + epsilon * (mass - 1 - mass.log())
    lost = (-(minima + relax * mass.log()) / (relax + epsilon)).expm1().masked_fill_(mass == 0, 0)
    return _conjugate(coupling, side, potential_of(coupling, side, minima, mass)) - epsilon * mass * lost


def _rows_value(coupling: Coupling) -> Tensor:
    of_rows = _weighted_sum(coupling, ROWS, _solved_slope(coupling, ROWS))
    if coupling.settings.quadratic:
        of_rows -= coupling.totals(ROWS, True, Field(coupling.potentials, cost=-1)).sums.sum(1) / 2
    return coupling.shards.total(of_rows)


def _columns_value(coupling: Coupling, g: Tensor) -> Tensor:
    return _weighted_sum(coupling, COLUMNS, _conjugate(coupling, COLUMNS, g))


def _is_swamped(coupling: Coupling, value: Tensor) -> Tensor:
    mass = 1 if coupling.problem.b is None else coupling.problem.b.sum(1)
    mass = mass if coupling.problem.scales is None else mass * coupling.problem.scales
    return value.abs() < _SWAMPED * coupling.settings.epsilon * mass


def _other_mass(coupling: Coupling, side: int, swamped: Tensor) -> Tensor | None:
    """A huge ε would turn the rounding of a mass of 1 into most of the objective, so that is taken as 1."""
    if coupling.problem.a is None:
        return None
    mass = coupling.joined(side, coupling.weights[1 - side].sum(1, keepdim=True))
    return mass.masked_fill(swamped[:, None] & ((mass - 1).abs() < MASS_ROUNDING), 1)


def _without_noise(coupling: Coupling, value: Tensor) -> Tensor:
    """Return g, with 0 for what is no larger than its own rounding. ``value`` is its part of the dual."""
    g, settings = coupling.potentials[COLUMNS], coupling.settings
    if settings.relax is None:
        g = g - (value if coupling.problem.b is None else value / coupling.problem.b.sum(1))[:, None]
    noise, softest = NOISE[coupling.problem.dtype], min(settings.penalty(ROWS), settings.penalty(COLUMNS))
    if isinstance(coupling.epsilon, Tensor):
        return g.masked_fill(g.abs() <= noise * coupling.epsilon.clamp(max=softest), 0)
    return g.hardshrink(noise * min(coupling.epsilon, softest))
