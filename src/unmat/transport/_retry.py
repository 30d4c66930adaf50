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
    packed: Tensor,
    solve: Solver,
    problem: Problem,
    start: Tensor | None,
    settings: Settings,
    may_read: bool = True,
) -> Tensor:
    """Return ``packed``, with the result of plain iterations wherever only they meet the tolerance.

    Where the errors cannot be read, the retry is queued anyway. Solved problems get no mass, and end at once.
    """
    tolerance, plainly = settings.tolerance, settings._replace(update=PLAIN)
    if settings.update == PLAIN or tolerance is None or packed.is_meta or not len(packed):
        return packed
    if not (may_read and may_wait(packed.device, settings)):
        is_short = packed[:, -2:-1] > tolerance
        a, b = (torch.where(is_short, side, 0) for side in problem.weights())
        plain = solve(problem._replace(a=a, b=b), start, plainly)
        return torch.where(is_short & (plain[:, -2:-1] <= tolerance), plain, packed)
    if packed[:, -2].max().item() <= tolerance or not len(
        short := (packed[:, -2] > tolerance).nonzero()[:, 0]
    ):
        return packed
    plain = solve(problem.take(short), None if start is None else start[short], plainly)
    return packed.index_copy(0, short, torch.where(plain[:, -2:-1] <= tolerance, plain, packed[short]))
