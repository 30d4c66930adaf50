"""Entropic Gromov-Wasserstein between two sets of points, as a series of implicit solves.

With each set centred and n = ‖x‖², the loss of a plan P is a constant − 4 (Σa) ⟨P, n mᵀ⟩ − 8 ‖xᵀ P y‖²
(Scetbon et al. 2022; Zhang et al. 2024). Its gradient is thus a cost of low rank, given the alignment xᵀ P y.
"""

import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import check_matrices, check_same_device, checked_count
from .._runtime import Backend, uncompiled, without_autocast, without_derivative
from ._arguments import checked_problem, checked_settings
from ._failures import check_outcome, fault_of_points
from ._ops import read, solve_op
from ._problem import COLUMNS, DEFAULT_TOLERANCE, Problem, Settings
from ._result import Transport


@uncompiled
def gromov_wasserstein(
    x: Tensor,
    y: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    epsilon: float | Tensor,
    max_steps: int = 1000,
    max_iterations: int = 1000,
    tolerance: float | None = 1e-3,
    check: bool = True,
    backend: Backend | None = None,
) -> Transport:
    """Couple two sets of points in different spaces, so that the distances within each set agree.

    It finds a local minimum of Σ (‖xᵢ − xₖ‖² − ‖yⱼ − yₗ‖²)² Pᵢⱼ Pₖₗ + ε KL(P ‖ a⊗b) by the steps of POT's
    ``entropic_gromov_wasserstein`` (Peyré et al. 2016), with no N × N or N × M matrix. It waits for a GPU.

    In the result, ``cost`` is that sum, and ``objective`` has the KL term too. Only ``objective`` is
    differentiable. ``f``, ``g`` and ``marginal_error`` are the last step's, and ``iterations`` counts all.

    Args:
        x: [..., N, D].
        y: [..., M, E]. The batch dimensions broadcast with those of ``x``.
        epsilon: ε, in the units of a distance to the fourth power. A tensor [...] has one for each problem.
        max_steps: The most solves.
        max_iterations: The most iterations of each.
        tolerance: Of each solve, and of the change from one to the next. None runs all the steps.

    The other arguments are those of ``sinkhorn``.

    Example:
        >>> x = torch.tensor([[0.0], [1.0], [3.0]])
        >>> turned = torch.tensor([[0.0, 3.0], [0.0, 0.0], [0.0, 1.0]])
        >>> gromov_wasserstein(x, turned, epsilon=0.5).plan().argmax(1).tolist()
        [1, 2, 0]
    """
    given, batch_shape = checked_problem("x", *_checked_sets(x, y), a, b, True)
    if isinstance(epsilon, Iterable) and not isinstance(epsilon, Tensor):
        raise TypeError(
            f"epsilon must be a number, or a tensor with one for each problem; got {type(epsilon).__name__}."
        )
    max_steps = checked_count("max_steps", max_steps, "from 1 to 2**30", 1, 1 << 30)
    options = epsilon, False, max_iterations, tolerance, None, backend
    given, settings = checked_settings(given, batch_shape, False, "sqeuclidean", False, *options)
    with without_autocast(x.device):
        sets = _sets_of(given)
        with torch.no_grad():
            packed, alignment, is_still = _align(given.detach(), sets, settings, max_steps)
        last_step = _linearised(given, sets, alignment)
    if check:
        _check_points(given.detach())
        check_outcome(packed, last_step.detach(), settings, batch_shape, (a, b), "xy", stacklevel=4)
        if tolerance is not None and not is_still.all():
            message = f"The plan was still changing after max_steps ({max_steps}). Raise that, or epsilon."
            warnings.warn(message, stacklevel=3)
    return _GromovTransport(last_step, settings, packed, batch_shape, sets, alignment, is_still)


def _checked_sets(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    check_matrices("x", x, "[..., N, D]", " Give single numbers a last dimension of 1.")
    check_matrices("y", y, "[..., M, E]", " Give single numbers a last dimension of 1.")
    check_same_device("y", y, "x", x.device)
    pairs = zip(reversed(x.shape[:-2]), reversed(y.shape[:-2]), strict=False)
    if any(one != other and 1 not in (one, other) for one, other in pairs):
        raise ValueError(
            f"The batch dimensions of x and y must agree; got shapes {tuple(x.shape)} and {tuple(y.shape)}."
        )
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return x.expand(*batch, *x.shape[-2:]), y.expand(*batch, *y.shape[-2:])


def _check_points(given: Problem) -> None:
    for side, name in enumerate("xy"):
        if fault := fault_of_points(name, given[side][given.weights()[side] != 0], ""):  # type: ignore[index]
            raise ValueError(fault)


class _Set(NamedTuple):
    """Centred points in float64. Those of weight 0 that are not finite are at the centre."""

    points: Tensor
    weights: Tensor  # [B, N, 1]

    def mean(self, values: Tensor) -> Tensor:
        mass = self.weights.sum(1, keepdim=True)
        return (self.weights * values).sum(1, keepdim=True) / torch.where(mass == 0, 1, mass)

    def norms(self) -> Tensor:
        return self.points.square().sum(2, keepdim=True)

    def inertia(self) -> Tensor:
        return (self.weights * self.norms()).sum((1, 2))

    def features(self) -> Tensor:
        """Return (‖x‖², 1, x), in which a squared distance is bilinear."""
        return torch.cat([norms := self.norms(), torch.ones_like(norms), self.points], 2)


def _sets_of(problem: Problem) -> list[_Set]:
    sets = []
    for side, weights in enumerate(problem.weights()):
        points: Tensor = problem[side]  # type: ignore[assignment]
        weights = weights * (0 not in problem.shape)  # Default weights cannot go to an empty set.
        is_padding = (weights[:, :, None] == 0) & ~(points.abs() < 1e9).all(2, keepdim=True)
        plain = _Set(points.masked_fill(is_padding, 0).double(), weights[:, :, None])
        sets.append(
            plain._replace(points=(plain.points - plain.mean(plain.points)).masked_fill(is_padding, 0))
        )
    return sets


def _distance_products(moments: Tensor) -> Tensor:
    """Return Σ ‖xᵢ − xₖ‖² ‖yⱼ − yₗ‖² Pᵢⱼ Pₖₗ from the features' moments under P."""
    swapped = moments
    for _ in range(2):
        swapped = torch.cat([swapped[:, :2].flip(1), -2 * swapped[:, 2:]], 1).mT
    return (swapped * moments).sum((1, 2))


def _own_products(one: _Set, weights: Tensor) -> Tensor:
    return _distance_products((features := one.features()).mT @ (weights * features))


def _linearised(given: Problem, sets: Sequence[_Set], alignment: Tensor) -> Problem:
    """Return points whose squared distances are the loss's gradient, plus their own squared lengths."""
    x, y = sets
    n, m = (one.norms() - one.mean(one.norms()) for one in sets)
    is_narrower = x.points.shape[2] <= y.points.shape[2]
    left, right = (x.points, y.points @ alignment.mT) if is_narrower else (x.points @ alignment, y.points)
    q, k = torch.cat([2 * x.weights.sum(1, keepdim=True) * n, 8 * left], 2), torch.cat([m, right], 2)
    # Coordinates of equal sizes lose the least to cancellation.
    of_q, of_k = x.mean(q.detach().square()).detach(), y.mean(k.detach().square()).detach()
    is_used = (of_q != 0) & (of_k != 0)
    ratio = torch.where(is_used, (of_k / of_q) ** 0.25, 1)
    return given._replace(
        first=(q * ratio * is_used).to(given.dtype), second=(k / ratio * is_used).to(given.dtype)
    )


def _lengths(problem: Problem, side: int) -> Tensor:
    return problem[side].double().square().sum(2)  # type: ignore[union-attr]


def _has_settled(step: Tensor, last_step: Tensor, unit: Tensor) -> Tensor:
    """Judge a step of the alignment, in the ``unit`` that a solve's tolerance could move it by."""
    move, last_move = torch.linalg.matrix_norm(step), torch.linalg.matrix_norm(last_step)
    # A small step that is growing is on its way out of a saddle. Only the solves' errors turn one back.
    is_small = ~(move > torch.where(move > last_move, unit / 1000, unit / 10))
    return is_small | (move < 3 * unit) & ((step * last_step).sum((1, 2)) < 0)


def _align(
    given: Problem, sets: Sequence[_Set], settings: Settings, max_steps: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the last step's packed solution, the alignment that it was for, and whether that has settled."""
    (x, y), n, tolerance = sets, given.shape[1], settings.tolerance
    size = (x.inertia() * y.inertia()).sqrt()
    unit = (DEFAULT_TOLERANCE if tolerance is None else tolerance) * size
    alignment = proposal = x.points.new_zeros(len(x.points), x.points.shape[2], y.points.shape[2])
    last_step, start, iterations, is_still = alignment, None, torch.zeros_like(unit), unit < 0
    for _ in range(max_steps):
        problem = _linearised(given, sets, alignment := proposal)
        if start is not None:
            start[:, n:-2] += _lengths(problem, COLUMNS)
        packed = solve_op(*problem, start, *settings)
        iterations = iterations + packed[:, -1]
        proposal = x.points.mT @ read(problem, packed, y.points, "product", settings)[:, :, :-1]
        is_still = is_still | _has_settled(step := proposal - alignment, last_step, unit)
        if tolerance is not None and is_still.all():
            break
        start, last_step = packed.clone(), step
        start[:, n:-2] -= _lengths(problem, COLUMNS)
        if tolerance is not None:
            proposal = torch.where(is_still[:, None, None], alignment, proposal)
    packed[:, -1] = iterations
    return packed, alignment, is_still


class _GromovTransport(Transport):
    """The last step's solution. The envelope theorem gives the objective's gradient at a fixed alignment."""

    def __init__(
        self, problem: Problem, settings: Settings, packed: Tensor, batch_shape: Sequence[int],
        sets: Sequence[_Set], alignment: Tensor, is_still: Tensor,
    ) -> None:  # fmt: skip
        super().__init__(problem, settings, packed, batch_shape)
        self._sets, self._alignment, self._is_still = sets, alignment, is_still

    @property
    def converged(self) -> Tensor:
        return super().converged & self._shaped(self._is_still)

    def _read(self, what: str, values: Tensor | None = None) -> Tensor:
        with without_autocast(self._packed.device):
            if what == "objective":
                return super()._read(what) + self._constant()
            problem = self._unchanged_problem().detach()
            if what == "cost":
                with torch.no_grad():
                    value = self._loss(problem)
            else:
                value = read(problem, self._packed, values, what, self._settings)
        message = (
            "Of gromov_wasserstein's result, only objective is differentiable in the points and weights."
        )
        return without_derivative(message, value, self._problem)

    def _constant(self) -> Tensor:
        """Return what the last step's objective lacks."""
        (x, y), constant = self._sets, 8 * self._alignment.square().sum((1, 2))
        for side, one in enumerate(self._sets):
            lengths = (one.weights[:, :, 0] * _lengths(self._problem, side)).sum(1)
            constant = constant + _own_products(one, one.weights) - lengths
        return constant - 8 * x.inertia() * y.inertia()

    def _loss(self, problem: Problem) -> Tensor:
        """With the plan's own marginals, so that their error cannot swamp a small loss."""
        x, y = self._sets
        of_rows = read(problem, self._packed, y.features(), "product", self._settings)
        of_columns = read(problem, self._packed, x.weights[:, :, :0], "transposed", self._settings)
        own = _own_products(x, of_rows[:, :, -1:]) + _own_products(y, of_columns)
        return (own - 2 * _distance_products(x.features().mT @ of_rows[:, :, :-1])).clamp(min=0)
