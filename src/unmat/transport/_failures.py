"""Says why a solve failed or stopped short. A kernel reports every failure alike, as NaN."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ._arguments import mass_tolerance
from ._problem import Problem, Settings


def check_outcome(
    errors: Tensor,
    problem: Problem,
    settings: Settings,
    batch_shape: Sequence[int],
    weights: tuple[Tensor | None, Tensor | None],
    names: str,
) -> None:
    """Raise for a failed problem, or warn of one above the tolerance. ``weights`` are as given."""
    if errors.is_meta or not len(errors):
        return
    worst = float(errors if len(errors) == 1 else errors.max())
    if math.isnan(worst):
        number = int(errors.isnan().nonzero()[0])
        index = tuple(map(int, np.unravel_index(number, tuple(batch_shape))))
        where = f" in problem {list(index)} of the batch" if index else ""
        given = [None if w is None else w.detach().expand(*batch_shape, w.shape[-1])[index] for w in weights]
        with torch.no_grad():
            fault = _fault_of_weights(given[0], given[1], problem.shape[1:], settings, where)
            raise ValueError(fault or _fault_of_costs(problem, number, settings, where, names))
    if settings.tolerance is not None and worst > settings.tolerance:
        short = int((errors > settings.tolerance).sum())
        which = f" in {short} of {len(errors)} problems" if batch_shape else ""
        float32 = problem.dtype == torch.float32 and worst < 1e-4 and not settings.quadratic
        warnings.warn(
            f"The solver stopped at a marginal error of {worst:.3g}"
            f"{which}, above the tolerance of {settings.tolerance:g}. Raise max_iterations "
            f"({settings.max_iterations}) or epsilon, or approach epsilon with epsilon_schedule."
            + (" An error this small may need float64 inputs." if float32 else ""),
            stacklevel=4,
        )


def _fault_of_weights(
    a: Tensor | None, b: Tensor | None, counts: Sequence[int], settings: Settings, where: str
) -> str | None:
    masses = []
    for name, weights, count in zip("ab", (a, b), counts, strict=True):
        values = torch.ones(min(count, 1), device="cpu") if weights is None else weights.double()
        if len(bad := values[~((values >= 0) & (values < math.inf))]):
            return f"{name} must hold finite weights, 0 or more; got {float(bad[0])}{where}."
        masses.append(float(values.sum()))
    if settings.relax is None and not abs(masses[0] - masses[1]) <= mass_tolerance(a, b) * masses[1]:
        return (
            f"a and b must have the same total mass; got {masses[0]:.7g} and {masses[1]:.7g}{where}. "
            f"Rescale one of them{'' if settings.quadratic else ', or pass relax'}."
        )
    return None


def _fault_of_costs(problem: Problem, number: int, settings: Settings, where: str, names: str) -> str:
    rows, cols = (weights[number] != 0 for weights in problem.weights())
    if problem.second is not None:
        for name, points in zip(
            names, (problem.first[number][rows], problem.second[number][cols]), strict=True
        ):
            if not points.isfinite().all():
                return (
                    f"{name} must be finite; got a NaN or infinite value{where}. Give such a point weight 0."
                )
    else:
        cost, live = problem.first[number], rows[:, None] & cols
        if (live & (cost.isnan() | cost.isneginf())).any():
            return (
                f"cost is invalid{where}: it holds NaN or -inf. Forbid a pair with +inf, "
                "and leave padding out with a zero weight."
            )
        allowed = live & cost.isfinite()
        for kind, stranded in (("row", rows & ~allowed.any(1)), ("column", cols & ~allowed.any(0))):
            if settings.relax is None and stranded.any():
                return (
                    f"cost is infeasible{where}: all the pairs of {kind} {int(stranded.nonzero()[0])} are "
                    f"forbidden. Give it weight 0{'' if settings.quadratic else ', or pass relax'}."
                )
    return (
        f"The costs overflow {problem.dtype} at epsilon={settings.epsilon:g}{where}. "
        "Scale them down, or raise epsilon."
    )
