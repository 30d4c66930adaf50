"""The forms that ``epsilon`` takes: a number, a schedule, one for each problem, or a relative one."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .._core.checks import check_real, check_same_device, checked_number
from .._core.costs import unit_vectors
from ._ops import read
from ._problem import Problem, Settings

Epsilon = float | Iterable[float] | Tensor

# An ε's inverse, and its products with costs, have to stay in the working precision's range.
RANGES = {torch.float32: (1e-30, 1e30), torch.float64: (1e-290, 1e290)}


def epsilon_schedule(start: float, end: float, *, decay: float = 0.5) -> tuple[float, ...]:
    """Return ε from ``start`` down to ``end``, multiplied by ``decay`` each iteration.

    It suits a fixed count of iterations. With a ``tolerance`` and one ε, the solver anneals by itself.

    Example:
        >>> epsilon_schedule(1.0, 0.2)
        (1.0, 0.5, 0.25, 0.2)
    """
    start = checked_number("start", start, "a finite number above 0", above=0)
    end = checked_number("end", end, f"a number above 0 and at most start, {start}", above=0, at_most=start)
    decay = checked_number("decay", decay, "a number between 0 and 1", above=0, below=1)
    steps = math.ceil((math.log(end) - math.log(start)) / math.log(decay) - 1e-9)
    if steps > 1_000_000:
        raise ValueError(f"decay must reach end within a million steps; got {decay}, which takes {steps:,}.")
    return (*(start * decay**step for step in range(steps)), end)


def checked_scale(name: str, value: float, dtype: torch.dtype) -> float:
    """Return a number in the units of costs that are worked on in ``dtype``."""
    low, high = RANGES[dtype]
    if type(value) is float and low <= value <= high:
        return value
    return checked_number(name, value, f"a number above 0, from {low} to {high}", at_least=low, at_most=high)


def checked_schedule(epsilon: Iterable[float], max_iterations: int, dtype: torch.dtype) -> tuple[float, ...]:
    """Return as much of it as there are iterations for, with its end."""
    epsilons = [checked_scale("epsilon", value, dtype) for value in epsilon]
    if not epsilons:
        raise ValueError("epsilon must be a number or a non-empty sequence of them; got an empty one.")
    return (*epsilons[:-1][: max_iterations - 1], epsilons[-1])


def checked_for_each(epsilon: Tensor, batch_shape: Sequence[int], device: torch.device) -> Tensor:
    """Return one for each problem of the flat batch."""
    check_real("epsilon", epsilon)
    check_same_device("epsilon", epsilon, "the problem", device)
    pairs = zip(reversed(epsilon.shape), reversed(batch_shape), strict=False)
    if epsilon.dim() > len(batch_shape) or any(own not in (1, wanted) for own, wanted in pairs):
        raise ValueError(
            f"A tensor epsilon has one for each problem, so it must have shape {tuple(batch_shape)}; "
            f"got {tuple(epsilon.shape)}. For a schedule, pass a sequence of numbers."
        )
    return epsilon.double().expand(batch_shape).reshape(-1)


def scaled(problem: Problem, settings: Settings, factors: Tensor) -> Problem:
    """Multiply each problem's ε by its factor. One out of range becomes NaN, and fails its problem."""
    scales, (low, high) = (
        factors if problem.scales is None else problem.scales * factors,
        RANGES[problem.dtype],
    )
    is_valid = (scales * min(settings.epsilons) >= low) & (scales * max(settings.epsilons) <= high)
    return problem._replace(scales=torch.where(is_valid, scales, math.nan).contiguous())


def mean_cost(total: Tensor, pairs: Tensor) -> Tensor:
    """Return what ``relative_epsilon`` multiplies by. Where nothing costs anything, any ε will do."""
    return torch.where(total == 0, 1, total / pairs.clamp(min=1))


def total_cost(problem: Problem, settings: Settings) -> tuple[Tensor, Tensor]:
    """Return the sum [B] of the costs of the allowed pairs that take part, and their count."""
    rows, columns = (weights != 0 for weights in problem.weights())
    if problem.second is None:
        counted = rows[:, :, None] & columns[:, None] & problem.first.isfinite()
        return problem.first.where(counted, 0).sum((1, 2), dtype=torch.float64), counted.sum((1, 2))
    n, m = (live.sum(1).double() for live in (rows, columns))
    q, k = (
        x.where(live[:, :, None], 0).double()
        for x, live in ((problem.first, rows), (problem.second, columns))
    )
    if settings.metric == "euclidean":
        return n * m * _mean_distance(
            q, k, rows / n.clamp(min=1)[:, None], columns / m.clamp(min=1)[:, None], settings
        ), n * m
    if settings.metric != "sqeuclidean":
        q, k = (unit_vectors(q), unit_vectors(k)) if settings.metric == "cosine" else (q, k)
        products = (q.sum(1) * k.sum(1)).sum(1)
        return n * m - products if settings.metric == "cosine" else products, n * m
    centre = (k.sum(1) / m.clamp(min=1)[:, None])[:, None]
    of_rows, of_columns = (
        ((x - centre).square().sum(2) * live).sum(1) for x, live in ((q, rows), (k, columns))
    )
    return m * of_rows + n * of_columns, n * m


def _mean_distance(q: Tensor, k: Tensor, a: Tensor, b: Tensor, settings: Settings) -> Tensor:
    # As ε grows, the objective tends to the mean cost, and it is read with no matrix and with its gradient.
    flat = Settings(False, "euclidean", False, (1e150,), 1, None, None, settings.backend)
    packed = q.new_zeros(len(q), q.shape[1] + k.shape[1] + 2)
    return read(Problem(q, k, a, b), packed, None, "objective", flat).nan_to_num(math.nan, 0, 0)
