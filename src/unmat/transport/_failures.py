"""Says why a solve failed or stopped short. A kernel reports every failure alike, as NaN."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._core.status import in_problem
from ._arguments import mass_tolerance
from ._epsilon import RANGES
from ._problem import COLUMNS, PLAIN, ROWS, Problem, Settings

_LEAST_SHARE = 1e-6  # of the mass, that a relaxed plan can move without a warning


def first_failure(errors: Tensor, batch_shape: Sequence[int]) -> tuple[int, tuple[int, ...], str]:
    """Return the first failed problem's number, its index in the batch, and the words for that."""
    number = int(errors.isnan().nonzero()[0])
    index = tuple(map(int, np.unravel_index(number, tuple(batch_shape))))
    return number, index, in_problem(index)


def fault_of_side(name: str, weights: Tensor, where: str) -> str | None:
    """Say what is wrong with one side's weights, if anything."""
    bad = weights[~((weights >= 0) & (weights < math.inf))]
    return f"{name} must hold finite weights, 0 or more; got {float(bad[0])}{where}." if len(bad) else None


def fault_of_points(name: str, points: Tensor, where: str) -> str | None:
    """Say what is wrong with the points that take part, if anything."""
    if points.isfinite().all():
        return None
    return f"{name} must be finite; got a NaN or infinite value{where}. Give such a point weight 0."


def check_outcome(
    packed: Tensor,
    problem: Problem,
    settings: Settings,
    batch_shape: Sequence[int],
    weights: tuple[Tensor | None, Tensor | None],
    names: Sequence[str],
    stacklevel: int,
) -> None:
    """Raise for a failed problem, or warn of a result that is of no use. ``weights`` are as given."""
    errors = packed[:, -2]
    if errors.is_meta or not len(errors):
        return
    worst = float(errors if len(errors) == 1 else errors.max())
    if math.isnan(worst):
        number, index, where = first_failure(errors, batch_shape)
        given = [None if w is None else w.detach().expand(*batch_shape, w.shape[-1])[index] for w in weights]
        with torch.no_grad():
            fault = fault_of_weights(given[0], given[1], problem.shape[1:], settings, where)
            fault = fault or fault_of_input(problem, number, settings, where, names)
            raise ValueError(fault or _fault_of_epsilon(problem, number, settings, where))
    if settings.relax is not None and (doubt := _lost_mass(packed, problem, settings, batch_shape)):
        warnings.warn(doubt, stacklevel=stacklevel)
    if worst == math.inf:
        epsilon = _epsilon(problem, settings, int(errors.argmax()))
        warnings.warn(
            f"The points spread too far for Tensor Core products to resolve epsilon={epsilon:g}, "
            "so the result means nothing. Give far points weight 0, raise epsilon, or pass a tolerance, "
            "which lets the solve go on more precisely.",
            stacklevel=stacklevel,
        )
    elif settings.tolerance is not None and worst > settings.tolerance:
        short = int((errors > settings.tolerance).sum())
        which = f" in {short} of {len(errors)} problems" if batch_shape else ""
        float32 = problem.dtype == torch.float32 and worst < 1e-4 and not settings.quadratic
        warnings.warn(
            f"The solver stopped at a marginal error of {worst:.3g}"
            f"{which}, above the tolerance of {settings.tolerance:g}. Raise max_iterations "
            f"({settings.max_iterations}) or epsilon."
            + (
                " One epsilon, and no schedule, lets the solver accelerate."
                if settings.update == PLAIN
                else ""
            )
            + (" An error this small may need float64 inputs." if float32 else ""),
            stacklevel=stacklevel,
        )


def _epsilon(problem: Problem, settings: Settings, number: int) -> float:
    return settings.epsilon * (1 if problem.scales is None else float(problem.scales[number]))


def _lost_mass(
    packed: Tensor, problem: Problem, settings: Settings, batch_shape: Sequence[int]
) -> str | None:
    """Say so if a relaxed plan is as good as empty. Only the columns are read, which every shard has."""
    b, of_a, of_b = problem.weights()[COLUMNS], settings.penalty(ROWS), settings.penalty(COLUMNS)
    if 0 in problem.shape or math.inf in (of_a, of_b):
        return None
    log_shares = (b.log() - packed[:, -2 - b.shape[1] : -2] / of_b).logsumexp(1) - b.sum(1).log()
    least, number = log_shares.nan_to_num(0, neginf=0).min(0)
    if (log_share := float(least)) >= math.log(_LEAST_SHARE):
        return None
    index = list(map(int, np.unravel_index(int(number), tuple(batch_shape))))
    # A pair of cost C keeps exp(−C / (2 relax + ε)) of its mass.
    cost = -log_share * (of_a + of_b + _epsilon(problem, settings, int(number)))
    relax = f"{of_a:g}" if of_a == of_b else f"({of_a:g}, {of_b:g})"
    return (
        f"The plan moves almost no mass{f' in problem {index} of the batch' if index else ''}: "
        f"{math.exp(log_share):.2g} of b's. That is what relax={relax} leaves of costs of about "
        f"{cost:.3g}. Raise relax to the costs' scale, or scale them down."
    )


def fault_of_weights(
    a: Tensor | None, b: Tensor | None, counts: Sequence[int], settings: Settings, where: str
) -> str | None:
    """Say what is wrong with one problem's weights, as given, if anything."""
    masses = []
    for name, weights, count in zip("ab", (a, b), counts, strict=True):
        values = torch.ones(min(count, 1), device="cpu") if weights is None else weights.double()
        if fault := fault_of_side(name, values, where):
            return fault
        masses.append(float(values.sum()))
    if settings.relax is None and not abs(masses[0] - masses[1]) <= mass_tolerance(a, b) * masses[1]:
        return (
            f"a and b must have the same total mass; got {masses[0]:.7g} and {masses[1]:.7g}{where}. "
            f"Rescale one of them{'' if settings.quadratic else ', or pass relax'}."
        )
    for side, name in enumerate("ab"):
        if settings.penalty(side) == math.inf and masses[side] > 0 == masses[1 - side]:
            return f"{name} keeps its constraint, but the other side has no mass{where}. Relax both sides."
    return None


def fault_of_input(
    problem: Problem, number: int, settings: Settings, where: str, names: Sequence[str]
) -> str | None:
    """Say what is wrong with a problem's costs or points, if anything."""
    rows, cols = (weights[number] != 0 for weights in problem.weights())
    if problem.second is not None:
        for name, points in zip(
            names, (problem.first[number][rows], problem.second[number][cols]), strict=True
        ):
            if fault := fault_of_points(name, points, where):
                return fault
    else:
        cost, live = problem.first[number], rows[:, None] & cols
        if (live & (cost.isnan() | cost.isneginf())).any():
            return (
                f"cost is invalid{where}: it holds NaN or -inf. Forbid a pair with +inf, "
                "and leave padding out with a zero weight."
            )
        allowed = live & cost.isfinite()
        for side, kind, stranded in (
            (ROWS, "row", rows & ~allowed.any(1)),
            (COLUMNS, "column", cols & ~allowed.any(0)),
        ):
            if settings.penalty(side) == math.inf and stranded.any():
                return (
                    f"cost is infeasible{where}: all the pairs of {kind} {int(stranded.nonzero()[0])} are "
                    f"forbidden. Give it weight 0{'' if settings.quadratic else ', or pass relax'}."
                )
    return None


def _fault_of_epsilon(problem: Problem, number: int, settings: Settings, where: str) -> str:
    if math.isnan(epsilon := _epsilon(problem, settings, number)):
        low, high = RANGES[problem.dtype]
        return (
            f"epsilon must be from {low} to {high}, and is not{where}. "
            "With relative_epsilon that is after its product with the mean cost, which cannot be negative."
        )
    return (
        f"The costs overflow {problem.dtype} at epsilon={epsilon:g}{where}. "
        "Scale them down, or raise epsilon."
    )
