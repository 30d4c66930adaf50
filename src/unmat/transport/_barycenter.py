"""The entropic barycenter of histograms on a fixed support."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_matrices, check_real, check_same_device
from .._runtime import Backend, define_op, first_order, needs_derivative, without_autocast
from . import _barycenter_adjoint
from ._arguments import checked_settings, mass_tolerance
from ._backend import backend_for
from ._failures import fault_of_side, first_failure
from ._problem import SETTINGS_SCHEMA, Problem, Settings


def barycenter(
    cost: Tensor,
    histograms: Tensor,
    weights: Tensor | None = None,
    *,
    epsilon: float,
    max_iterations: int = 1000,
    tolerance: float | None = 1e-4,
    check: bool = True,
    backend: Backend | None = None,
) -> Tensor:
    """Return the histogram [..., N] whose plans from ``histograms`` have the least mean of ⟨P, C⟩ − ε H(P).

    That is the result of POT's ``barycenter`` with ``method="sinkhorn_log"`` (Benamou et al. 2015). It is
    differentiable once in all three tensors, and the backward pass holds the S plans. With ``tolerance=None``
    and ``check=False``, a call never waits for a GPU.

    Args:
        cost: [N, N], finite: from a bin of the histograms to a bin of the result.
        histograms: [..., S, N]. The S of a problem have the same total mass, which the result has too.
        weights: [..., S], by default equal. They are scaled to sum to 1.
        epsilon: ε, in the units of the costs.
        tolerance: Stop when no plan ends further than this from the result, in L1 over the mass.

    The other arguments are those of ``sinkhorn``.

    Example:
        >>> bins = torch.arange(5.0)
        >>> ends = torch.eye(5)[[0, 4]]
        >>> barycenter((bins[:, None] - bins).square(), ends, epsilon=0.1).round(decimals=3).tolist()
        [0.0, 0.0, 1.0, 0.0, 0.0]
    """
    histograms, weights = _checked_tensors(cost, histograms, weights)
    *batch_shape, count, n = histograms.shape
    if isinstance(epsilon, Iterable):
        raise TypeError(f"epsilon must be a number; got {type(epsilon).__name__}.")
    typed = Problem(cost[None], histograms, None, None)
    _, settings = checked_settings(
        typed, (), False, "", False, epsilon, False, max_iterations, tolerance, None, backend
    )
    given = histograms.reshape(math.prod(batch_shape), count, n).double()
    shares = weights.reshape(-1, count).double()
    masses = given.sum(2, keepdim=True)
    shares = shares / shares.sum(1, keepdim=True).abs()
    mass = (masses * shares[:, :, None]).sum(1, keepdim=True)
    agrees = ((masses - mass).abs() <= mass_tolerance(histograms, None) * mass).all(1, keepdim=True)
    given = torch.where(masses == 0, 1 / max(n, 1), given / masses.abs().clamp(min=1e-300))
    parts = cost.to(typed.dtype), given, shares
    if any(needs_derivative(part) for part in parts):
        centre, _, errors = _Barycenter.apply(*parts, settings)
    else:
        centre, _, errors = solve_op(*(part.detach() for part in parts), *settings)
    if check and not errors.is_meta and len(errors):
        _check(torch.where(agrees[:, 0, 0], errors, math.nan), cost, histograms, weights, settings)
    return (centre * torch.where(agrees, mass, math.nan)[:, 0]).to(typed.dtype).view(*batch_shape, n)


def _checked_tensors(cost: Tensor, histograms: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the last two, with the same batch shape."""
    check_matrices("cost", cost, "[N, N]")
    check_matrices("histograms", histograms, "[..., S, N]")
    check_same_device("histograms", histograms, "cost", cost.device)
    if cost.is_mps:
        raise ValueError(
            f"cost is on {cost.device}, which has no float64 for the potentials. Move it to the CPU."
        )
    count, n = histograms.shape[-2:]
    if cost.shape != (n, n) or not count:
        raise ValueError(
            "cost must be [N, N] and histograms [..., S, N], with one in each row and at least one; "
            f"got shapes {tuple(cost.shape)} and {tuple(histograms.shape)}."
        )
    if weights is None:
        return histograms, cost.new_ones(histograms.shape[:-1], dtype=torch.float64)
    check_real("weights", weights)
    check_same_device("weights", weights, "cost", cost.device)
    pairs = zip(reversed(weights.shape[:-1]), reversed(histograms.shape[:-2]), strict=False)
    if weights.shape[-1:] != (count,) or any(x != y and 1 not in (x, y) for x, y in pairs):
        raise ValueError(
            f"weights must have shape {tuple(histograms.shape[:-1])}; got {tuple(weights.shape)}."
        )
    histograms, widened = torch.broadcast_tensors(histograms, weights[..., None])
    return histograms, weights.expand(widened.shape[:-1])


@torch.no_grad()
def _check(errors: Tensor, cost: Tensor, histograms: Tensor, weights: Tensor, settings: Settings) -> None:
    if math.isnan(worst := float(errors.max())):
        index, where = first_failure(errors, weights.shape[:-1])[1:]
        low, high = histograms[index].double().sum(1).aminmax()
        if fault := fault_of_side("histograms", histograms[index], where) or fault_of_side(
            "weights", weights[index], where
        ):
            raise ValueError(fault)
        if not weights[index].any():
            raise ValueError(f"weights must not all be 0{where}.")
        if not cost.isfinite().all():
            raise ValueError("cost must be finite. Give a pair that is to be avoided a large cost.")
        raise ValueError(
            f"histograms must have the same total mass; got from {low:.7g} to {high:.7g}{where}."
        )
    if settings.tolerance is not None and worst > settings.tolerance:
        warnings.warn(
            f"The solver stopped at an error of {worst:.3g}, above the tolerance of {settings.tolerance:g}. "
            f"Raise max_iterations ({settings.max_iterations}) or epsilon.",
            stacklevel=4,
        )


def _fake_solve(cost: Tensor, histograms: Tensor, *others: object) -> tuple[Tensor, Tensor, Tensor]:
    batch, _, n = histograms.shape
    return histograms.new_empty(batch, n), histograms.new_empty(histograms.shape), histograms.new_empty(batch)


_PARTS = "Tensor cost, Tensor histograms, Tensor weights"


@define_op(f"_transport_barycenter({_PARTS}, {SETTINGS_SCHEMA}) -> (Tensor, Tensor, Tensor)", _fake_solve)
def solve_op(
    cost: Tensor, histograms: Tensor, weights: Tensor, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Take histograms and weights that sum to 1. Returns the barycenters, potentials and errors."""
    settings = Settings.of(options)
    solve = backend_for(settings.backend, cost.device).barycenter
    if not histograms.numel():
        return *_fake_solve(cost, histograms)[:2], weights.new_zeros(len(weights))
    with without_autocast(cost.device):
        centre, potentials, errors = solve(cost, histograms.contiguous(), weights.contiguous(), settings)
    least = torch.minimum(histograms.amin((1, 2)), weights.amin(1))
    is_valid = (least >= 0) & (cost.amax() < math.inf) & ~errors.isnan()
    return centre.where(is_valid[:, None], math.nan), potentials, errors.where(is_valid, math.nan)


@define_op(
    f"_transport_barycenter_pull_back({_PARTS}, Tensor potentials, Tensor upstream, {SETTINGS_SCHEMA}) "
    "-> (Tensor, Tensor, Tensor)",
    lambda *arguments: tuple(part.new_empty(part.shape) for part in arguments[:3]),
)
def pull_back_op(*arguments: Any) -> tuple[Tensor, ...]:
    with without_autocast(arguments[0].device):
        return _barycenter_adjoint.pull_back(*arguments[:5], Settings.of(arguments[5:]))  # type: ignore[call-arg]


class _Barycenter(torch.autograd.Function):
    @staticmethod
    def forward(cost: Tensor, histograms: Tensor, weights: Tensor, settings: Settings) -> tuple[Tensor, ...]:
        return solve_op(cost.detach(), histograms.detach(), weights.detach(), *settings)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs[:3], output[1])
        ctx.mark_non_differentiable(*output[1:])
        ctx.settings = inputs[3]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        sources = *ctx.saved_tensors, upstream
        gradients = pull_back_op(*(source.detach() for source in sources), *ctx.settings)
        return *(first_order("barycenter", gradient, sources) for gradient in gradients), None
