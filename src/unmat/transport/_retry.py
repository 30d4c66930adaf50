"""An accelerated solve that stops short is taken again with plain iterations, so it never does worse.

The kernels for stored costs do the same within their launch.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ._problem import PLAIN, Problem, Settings, may_wait

Solver = Callable[[Problem, Tensor | None, Settings], Tensor]


def solve_with_retry(solve: Solver, problem: Problem, start: Tensor | None, settings: Settings) -> Tensor:
    """Return the packed result."""
    return retry_plainly(solve(problem, start, settings), solve, problem, start, settings)


def retry_plainly(
    packed: Tensor, solve: Solver, problem: Problem, start: Tensor | None, settings: Settings
) -> Tensor:
    """Return ``packed``, with the result of plain iterations wherever only they meet the tolerance."""
    tolerance = settings.tolerance
    if settings.update == PLAIN or tolerance is None or not may_wait(packed.device, settings):
        return packed
    if packed.is_meta or not len(packed) or packed[:, -2].max().item() <= tolerance:
        return packed
    if not len(short := (packed[:, -2] > tolerance).nonzero()[:, 0]):
        return packed
    plain = solve(
        problem.take(short), None if start is None else start[short], settings._replace(update=PLAIN)
    )
    return packed.index_copy(0, short, torch.where(plain[:, -2:-1] <= tolerance, plain, packed[short]))
