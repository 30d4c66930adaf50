"""What is read from a solution, and its gradients.

The objective's gradients come from the envelope theorem. Any other reading L(P) has the gradient
W ∘ (α + β − ∂L/∂P) in the costs, where α and β solve the adjoint system of the marginals.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._adjoint import solve_adjoint
from ._coupling import Coupling, Field, TiledCoupling
from ._problem import COLUMNS, ROWS

_SIDES = (ROWS, COLUMNS)
_FIRST, _SECOND, _A, _B, _VALUES = range(5)  # the inputs that can have a gradient


def read(coupling: Coupling, values: Tensor | None, what: str) -> Tensor:
    """Return the "objective", the "cost", the "plan", or the "product" P [values, 1] or "transposed" one."""
    sign = -1 if coupling.settings.maximize else 1
    if what == "objective":
        return sign * _objective(coupling)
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


def _line_values(coupling: Coupling, side: int) -> Tensor:
    relax, potential = coupling.settings.relax, coupling.potentials[side]
    return potential if relax is None else -relax * (-potential / relax).expm1()


def _objective(coupling: Coupling) -> Tensor:
    (a, b), epsilon = coupling.weights, coupling.settings.epsilon
    of_rows = (a * _line_values(coupling, ROWS)).sum(1)
    if coupling.settings.quadratic:
        of_rows -= coupling.totals(ROWS, True, Field(coupling.potentials, cost=-1)).sums.sum(1) / 2
    elif coupling.problem.a is not None or coupling.settings.relax is not None:
        of_rows -= epsilon * (a * (coupling.kept_share(ROWS) - b.sum(1, keepdim=True))).sum(1)
    return coupling.shards.total(of_rows) + (b * _line_values(coupling, COLUMNS)).sum(1)


def _objective_slope(coupling: Coupling, side: int) -> Tensor:
    slope = _line_values(coupling, side)
    if coupling.settings.quadratic:
        return slope
    other_mass = coupling.joined(side, coupling.weights[1 - side].sum(1, keepdim=True))
    return slope - coupling.settings.epsilon * (coupling.kept_share(side) - other_mass)


def pull_back(
    coupling: Coupling, values: Tensor | None, what: str, upstream: Tensor, wanted: Sequence[bool]
) -> dict[int, Tensor]:
    """Return at least the ``wanted`` gradients, by their places among the problem's parts and ``values``."""
    gradients, field, settings = {}, None, coupling.settings
    # A number's gradients are found for an upstream gradient of 1, and scaled.
    scale = (-upstream if settings.maximize else upstream) if upstream.dim() == 1 else None
    if values is not None:
        side = ROWS if what == "product" else COLUMNS
        upstream, values = _of_live(coupling, side, upstream), _of_live(coupling, 1 - side, values)
        if wanted[_VALUES]:
            products = coupling.totals(1 - side, True, values=upstream[:, :, :-1]).products
            assert products is not None
            gradients[_VALUES] = coupling.joined(1 - side, products)
    if not any(wanted[:_VALUES]):
        return gradients

    if what == "objective":
        slopes = [_objective_slope(coupling, side) for side in _SIDES] if any(wanted[_A:]) else []
    elif what == "cost":
        field, slopes = _cost_adjoint(coupling)
    else:
        loss = Field(dense=-upstream) if values is None else _product_field(side, upstream, values)
        field, slopes = _adjoint(coupling, loss, [0, 0])
    for side, slope in enumerate(slopes):
        gradients[_A + side] = _of_live(coupling, side, slope if scale is None else slope * scale[:, None])
    if wanted[_FIRST] or wanted[_SECOND]:
        gradients |= _of_costs(coupling, what == "objective", field, scale, wanted)
    return gradients


def _product_field(side: int, upstream: Tensor, values: Tensor) -> Field:
    own, other = -upstream[:, :, -1], upstream.new_zeros(values.shape[:2])
    if side == ROWS:
        return Field((own, other), factors=(-upstream[:, :, :-1], values))
    return Field((other, own), factors=(values, -upstream[:, :, :-1]))


def _adjoint(coupling: Coupling, descent: Field, extra: Sequence[Tensor | int]) -> tuple[Field, list[Tensor]]:
    """From the field −∂L/∂P, return the field α + β − ∂L/∂P and the weights' gradients."""
    sums = [coupling.joined(side, coupling.totals(side, False, descent).sums) for side in _SIDES]
    alpha, beta = solve_adjoint(coupling, [extra[side] - sums[side] for side in _SIDES])
    terms = (alpha, beta) if descent.terms is None else (alpha + descent.terms[0], beta + descent.terms[1])
    return descent._replace(terms=terms), [
        alpha * _response(coupling, ROWS),
        beta * _response(coupling, COLUMNS),
    ]


def _response(coupling: Coupling, side: int) -> Tensor:
    settings = coupling.settings
    return coupling.kept_share(side) * (1 + settings.epsilon / (settings.relax or torch.inf))


def _cost_adjoint(coupling: Coupling) -> tuple[Field, list[Tensor]]:
    # Here ∂L/∂P = C, and α and β are close to f and g. Solving for the difference keeps its digits.
    f, g = known = coupling.finite(ROWS), coupling.finite(COLUMNS)
    relax = coupling.settings.relax
    extra = [0 if relax is None else -coupling.mass(s) * known[s] / relax for s in _SIDES]
    field, slopes = _adjoint(coupling, Field(known, cost=-1), extra)
    assert field.terms is not None
    # The costs' own gradient P is W × ε for Sinkhorn, and W × (f + g − C) for dual ascent.
    alpha, beta = field.terms
    if coupling.settings.quadratic:
        field = Field((alpha + f, beta + g), cost=-2)
    else:
        field = Field((alpha + coupling.settings.epsilon, beta), cost=-1)
    return field, [slopes[side] + known[side] * _response(coupling, side) for side in _SIDES]


def _of_costs(
    coupling: Coupling, of_plan: bool, field: Field | None, scale: Tensor | None, wanted: Sequence[bool]
) -> dict[int, Tensor]:
    points, problem = coupling.points, coupling.problem
    if points is None:
        assert isinstance(coupling, TiledCoupling)
        return {_FIRST: coupling.matrix(of_plan, field, problem.first.dtype, scale)}
    gradients = {}
    for side in _SIDES:
        if wanted[side]:
            sums, products = coupling.totals(side, of_plan, field, points.split(points.vectors)[1 - side])
            assert products is not None
            gradient = coupling.joined(side, points.gradient(problem, side, sums, products))
            gradients[side] = gradient if scale is None else gradient.mul_(scale[:, None, None])
    return gradients
