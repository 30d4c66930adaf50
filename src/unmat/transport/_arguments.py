"""Checks a call, and turns it into a flat ``Problem`` and its ``Settings``."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.checks import check_real, check_same_device, checked_count, checked_number
from .._runtime import check_backend
from ._epsilon import (
    Epsilon,
    checked_for_each,
    checked_scale,
    checked_schedule,
    mean_cost,
    scaled,
    total_cost,
)
from ._problem import ACCELERATED, PLAIN, Problem, Settings, uniform

MAX_SIDE = 1 << 26  # the kernels index a side with 32 bits, and count its lines with 28
MAX_ITERATIONS = 1 << 30

Relax = float | tuple[float | None, float | None] | None


def is_balanced(relax: Relax) -> bool:
    """Say whether it keeps both constraints."""
    if isinstance(relax, (tuple, list)):
        return all(is_balanced(side) for side in relax)
    return relax is None or (isinstance(relax, (float, np.floating)) and relax == math.inf)


def _checked_penalties(relax: Any, dtype: torch.dtype) -> tuple[float | None, float | None]:
    """Return the ``relax`` and ``column_relax`` of ``Settings``."""
    sides = relax if isinstance(relax, (tuple, list)) else (relax, relax)
    if len(sides) != 2:
        raise ValueError(f"relax must be a number, or a pair with one for a and one for b; got {len(sides)}.")
    of_a, of_b = (
        math.inf
        if not isinstance(side, (tuple, list)) and is_balanced(side)
        else checked_scale("relax", side, dtype)
        for side in sides
    )
    return (of_a, of_b) if of_a != of_b else (None if of_a == math.inf else of_a, None)


def checked_switch(relative_epsilon: object) -> bool:
    """Refuse OTT's names of other scales, which would all count as the mean."""
    if not isinstance(relative_epsilon, (bool, np.bool_)):
        raise TypeError(f"relative_epsilon must be True or False; got {relative_epsilon!r}.")
    return bool(relative_epsilon)


def checked_settings(
    problem: Problem, batch_shape: Sequence[int], quadratic: bool, metric: str, maximize: bool,
    epsilon: Epsilon, relative_epsilon: bool, max_iterations: int, tolerance: float | None, relax: Relax,
    backend: str | None,
) -> tuple[Problem, Settings]:  # fmt: skip
    """Check the options that every solver has. The problem comes back with the ``scales`` of its ε."""
    dtype, column_relax, for_each = problem.dtype, None, None
    max_iterations = checked_count("max_iterations", max_iterations, "from 1 to 2**30", 1, MAX_ITERATIONS)
    if tolerance is not None:
        tolerance = checked_number("tolerance", tolerance, "a finite number, 0 or more, or None", at_least=0)
    update = PLAIN if tolerance is None else ACCELERATED
    if type(epsilon) is float or not isinstance(epsilon, Iterable):  # The second test is slow.
        epsilons: tuple[float, ...] = (checked_scale("epsilon", epsilon, dtype),)
    elif isinstance(epsilon, Tensor):
        epsilons, for_each = (1.0,), checked_for_each(epsilon, batch_shape, problem.first.device)
    else:
        epsilons, update = checked_schedule(epsilon, max_iterations, dtype), PLAIN
    if relax is not None:
        relax, column_relax = _checked_penalties(relax, dtype)
    check_backend(backend)
    settings = Settings(
        quadratic,
        metric,
        bool(maximize),
        epsilons,
        max_iterations,
        tolerance,
        relax,
        backend,
        column_relax,
        update,
    )
    if for_each is not None:
        problem = scaled(problem, settings, for_each)
    if relative_epsilon is not False and checked_switch(relative_epsilon):
        problem = scaled(problem, settings, mean_cost(*total_cost(problem, settings)))
    return problem, settings


def mass_tolerance(a: Tensor | None, b: Tensor | None) -> float:
    """Return how far the total weights may differ, relatively: a little more than rounding explains."""
    given = [weights for weights in (a, b) if weights is not None and weights.is_floating_point()]
    return max([1e-4] + [4 * torch.finfo(weights.dtype).eps for weights in given])


def scaled_to(mass: Tensor, b: Tensor, allowed: float) -> Tensor:
    """Return ``b`` with exactly this total, or NaN if its own is further off than ``allowed``.

    That takes away what rounding left, which no plan could meet. It also makes the weights' gradients
    independent of the constant that f and g can trade.
    """
    own = b.sum(-1, keepdim=True)
    return b * torch.where((mass - own).abs() <= allowed * own, mass / (own + (own == 0)), math.nan)


def _flat(matrices: Tensor, batch_shape: Sequence[int]) -> Tensor:
    if not batch_shape:
        return matrices.unsqueeze(0)
    if len(batch_shape) == 1 and len(shape := matrices.shape) == 3 and shape[0] == batch_shape[0]:
        return matrices
    sizes = matrices.shape[-2:]
    return matrices.expand(*batch_shape, *sizes).reshape(math.prod(batch_shape), *sizes)


def _broadcast(name: str, weights: Tensor, size: int, batch_shape: Sequence[int]) -> Sequence[int]:
    pairs = zip(reversed(weights.shape[:-1]), reversed(batch_shape), strict=False)
    if weights.dim() == 0 or weights.shape[-1] != size or any(x != y and 1 not in (x, y) for x, y in pairs):
        raise ValueError(f"{name} must have shape {(*batch_shape, size)}; got {tuple(weights.shape)}.")
    if weights.dim() == 1 or weights.shape[:-1] == batch_shape:
        return batch_shape
    return torch.broadcast_shapes(weights.shape[:-1], batch_shape)


def _detach_padding(weights: Tensor, lines: Tensor, other_weights: Tensor | None) -> Tensor:
    """Give no gradient to a weight of 0 whose point, or whose least cost, is NaN or near overflow.

    An infinite gradient would turn a caller's mask into NaN. For points, ``other_weights`` is None.
    """
    if not weights.requires_grad or not lines.is_floating_point():
        return weights
    if other_weights is None:
        sizes = torch.linalg.vector_norm(lines.detach(), dim=-1, dtype=torch.float64).square()
    else:
        live = torch.where((other_weights != 0)[..., None, :], lines.detach(), math.inf)
        sizes = live.amin(-1).abs().double()
    largest = torch.finfo(torch.promote_types(weights.dtype, torch.float32)).max / 16
    return torch.where((weights != 0) | (sizes < largest), weights, weights.detach())


def checked_problem(
    name: str, first: Tensor, second: Tensor | None, a: Tensor | None, b: Tensor | None, balanced: bool
) -> tuple[Problem, Sequence[int]]:
    """Return the flat problem and its batch shape. Unequal masses that should be equal become NaN."""
    shape = tuple(first.shape)  # Slicing a torch.Size takes ten times as long.
    batch_shape: Sequence[int] = shape[:-2]
    n, m = shape[-2], shape[-1] if second is None else second.shape[-2]
    if n > MAX_SIDE or m > MAX_SIDE:
        raise ValueError(f"A problem can have at most {MAX_SIDE:,} rows and columns; got {n:,} × {m:,}.")
    if first.is_mps:
        raise ValueError(
            f"{name} is on {first.device}, which has no float64 for the potentials. Move it to the CPU."
        )
    if a is not None or b is not None:
        for side, weights, size in (("a", a, n), ("b", b, m)):
            if weights is not None:
                check_real(side, weights)
                check_same_device(side, weights, name, first.device)
                batch_shape = _broadcast(side, weights, size, batch_shape)
        allowed = mass_tolerance(a, b)
        a = uniform((n,), first.device) if a is None else a
        b = uniform((m,), first.device) if b is None else b
        if n and m and torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
            a = _detach_padding(a, first, b if second is None else None)
            b = _detach_padding(b, first.mT, a) if second is None else _detach_padding(b, second, None)
        a, b = a.double(), b.double()
        if balanced:
            b = scaled_to(a.sum(-1, keepdim=True), b, allowed)
        a, b = (_flat(weights[..., None], batch_shape)[:, :, 0].contiguous() for weights in (a, b))
    second = None if second is None else _flat(second, batch_shape)
    return Problem(_flat(first, batch_shape), second, a, b), batch_shape
