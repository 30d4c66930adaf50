"""What is read from a solution, and its gradients.

The objective's gradients come from the envelope theorem. Any other reading L(P) has the gradient
W ∘ (α + β − ∂L/∂P) in the costs, where α and β solve the adjoint system of the marginals.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._adjoint import solve_adjoint
from ._c_transform import c_transform
from ._coupling import Coupling, Field, TiledCoupling
from ._objective import is_swamped, objective, objective_slope_in_epsilon, objective_slopes, potential_of
from ._problem import COLUMNS, ROWS

_SIDES = (ROWS, COLUMNS)
_FIRST, _SECOND, _A, _B, _SCALES, _VALUES = range(6)  # the inputs that can have a gradient


def read(coupling: Coupling, values: Tensor | None, what: str) -> Tensor:
    """Return the "objective", the "cost", the "plan", or the "product" P [values, 1] or "transposed" one."""
    sign = -1 if coupling.settings.maximize else 1
    if what == "objective":
        return -objective(coupling) if sign < 0 else objective(coupling)
    if what == "cost":
        return sign * coupling.shards.total(coupling.totals(ROWS, True, Field(cost=1)).sums.sum(1))
    if what == "plan":
        assert isinstance(coupling, TiledCoupling)
        return coupling.matrix(True, None, coupling.problem.dtype)
    assert values is not None
    side = ROWS if what == "product" else COLUMNS
    sums, products = coupling.totals(side, True, values=_of_live(coupling, 1 - side, values))
    assert products is not None
    return coupling.joined(side, torch.cat([products, sums[:, :, None]], 2))


def _of_live(coupling: Coupling, side: int, values: Tensor) -> Tensor:
    if coupling.problem.a is None:
        return values
    live = coupling.weights[side] != 0
    return torch.where(live if values.dim() == 2 else live[:, :, None], values, 0)


def pull_back(
    coupling: Coupling, values: Tensor | None, what: str, upstream: Tensor, wanted: Sequence[bool]
) -> dict[int, Tensor]:
    """Return at least the ``wanted`` gradients, by their places among the problem's parts and ``values``."""
    gradients, field, settings = {}, None, coupling.settings
    # A number's gradients are found for an upstream gradient of 1, and scaled.
    scale = (-upstream if settings.maximize else upstream) if upstream.dim() == 1 else None
    if values is not None:
        side = ROWS if what == "product" else COLUMNS
        given = upstream, values
        upstream, values = _of_live(coupling, side, upstream), _of_live(coupling, 1 - side, values)
        if wanted[_VALUES]:
            products = coupling.totals(1 - side, True, values=upstream[:, :, :-1]).products
            assert products is not None
            gradients[_VALUES] = coupling.joined(1 - side, products)
    if not any(wanted[:_VALUES]):
        return gradients

    of_weights = wanted[_A] or wanted[_B]
    if what == "objective":
        slopes = objective_slopes(coupling) if of_weights else []
    elif what == "cost":
        field, slopes = _cost_adjoint(coupling, of_weights)
    else:
        loss = Field(dense=-upstream) if values is None else _product_field(side, upstream, values)
        field, (alpha, beta) = _adjoint(coupling, loss, [0, 0])
        slopes = []
        if of_weights:  # An empty line's own entries of v and of the upstream gradient count here.
            whole = field if values is None else _plus(_product_field(side, *given), alpha, beta)
            slopes = _weight_slopes(coupling, (alpha, beta), whole)
    for side, slope in enumerate(slopes):
        # A line of weight 0 with no finite limit is padding.
        slope = slope.masked_fill((coupling.weights[side] == 0) & ~slope.isfinite(), 0)
        gradients[_A + side] = slope if scale is None else slope * scale[:, None]
    if wanted[_SCALES]:
        slope = (
            objective_slope_in_epsilon(coupling)
            if field is None
            else _slope_in_epsilon(coupling, field, what)
        )
        gradients[_SCALES] = settings.epsilon * (slope if scale is None else slope * scale)
    if wanted[_FIRST] or wanted[_SECOND]:
        gradients |= _of_costs(coupling, what == "objective", field, scale, wanted)
    return gradients


def _slope_in_epsilon(coupling: Coupling, field: Field, what: str) -> Tensor:
    """A change of ε moves the plan as a change of (f + g − C) / ε in the costs would."""
    tiled = TiledCoupling(coupling.problem, coupling.packed, coupling.settings)
    moved = tiled.along_slacks(field)[:, None]
    if what == "cost":  # Its field also has the costs' own part, which ε does not have.
        slacks = Field((coupling.finite(ROWS), coupling.finite(COLUMNS)), cost=-1)
        moved -= tiled.totals(ROWS, True, slacks).sums.sum(1, keepdim=True)
    return coupling.shards.total((moved / coupling.epsilon)[:, 0])


def _product_field(side: int, upstream: Tensor, values: Tensor) -> Field:
    own, other = -upstream[:, :, -1], upstream.new_zeros(values.shape[:2])
    if side == ROWS:
        return Field((own, other), factors=(-upstream[:, :, :-1], values))
    return Field((other, own), factors=(values, -upstream[:, :, :-1]))


def _plus(field: Field, alpha: Tensor, beta: Tensor) -> Field:
    return field._replace(
        terms=(alpha, beta) if field.terms is None else (alpha + field.terms[0], beta + field.terms[1])
    )


def _adjoint(
    coupling: Coupling, descent: Field, extra: Sequence[Tensor | int]
) -> tuple[Field, Sequence[Tensor]]:
    """From the field −∂L/∂P, return the field α + β − ∂L/∂P, and α and β."""
    sums = [coupling.joined(side, coupling.totals(side, False, descent).sums) for side in _SIDES]
    multipliers = solve_adjoint(coupling, [extra[side] - sums[side] for side in _SIDES])
    return _plus(descent, *multipliers), multipliers


def _weight_slopes(coupling: Coupling, multipliers: Sequence[Tensor], field: Field) -> list[Tensor]:
    """A line of weight 0 has no multiplier, so it takes the field where its first mass would go."""
    settings, slopes = coupling.settings, []
    for side in _SIDES:
        empty = coupling.weights[side] == 0
        minima, means = c_transform(coupling, side, empty, coupling.potentials[1 - side], field)
        if (relax := settings.penalty(side)) < torch.inf:
            mass = coupling.joined(side, coupling.weights[1 - side].sum(1, keepdim=True))
            means = means * (-potential_of(coupling, side, minima, mass) / relax).exp()
        response = coupling.kept_share(side) * (1 + coupling.epsilon / relax)
        slopes.append(torch.where(empty, -means, multipliers[side] * response))
    return slopes


def _cost_adjoint(coupling: Coupling, of_weights: bool) -> tuple[Field, list[Tensor]]:
    # Here ∂L/∂P = C, and α and β are close to f and g. Solving for the difference keeps its digits, unless
    # f and g are mostly the rounding of a large ε.
    swamped, settings = is_swamped(coupling)[:, None], coupling.settings
    f, g = (coupling.finite(side).masked_fill_(swamped, 0) for side in _SIDES)
    known = f, g
    extra = [
        0 if settings.relax is None else -coupling.mass(s) * known[s] / settings.penalty(s) for s in _SIDES
    ]
    field, _ = _adjoint(coupling, Field(known, cost=-1), extra)
    assert field.terms is not None
    slopes = _weight_slopes(coupling, field.terms, field) if of_weights else []
    # The costs' own gradient P is W × ε for Sinkhorn, and W × (f + g − C) for dual ascent.
    alpha, beta = field.terms
    if coupling.settings.quadratic:
        return Field((alpha + f, beta + g), cost=-2), slopes
    return Field((alpha + coupling.epsilon, beta), cost=-1), slopes


def _of_costs(
    coupling: Coupling, of_plan: bool, field: Field | None, scale: Tensor | None, wanted: Sequence[bool]
) -> dict[int, Tensor]:
    if coupling.problem.second is None:
        assert isinstance(coupling, TiledCoupling)
        return {_FIRST: coupling.matrix(of_plan, field, coupling.problem.first.dtype, scale)}
    gradients = {}
    for side in _SIDES:
        if wanted[side]:
            gradient = coupling.joined(side, coupling.point_gradient(side, of_plan, field))
            gradients[side] = gradient if scale is None else gradient.mul_(scale[:, None, None])
    return gradients
