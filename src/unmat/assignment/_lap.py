"""The ``lap`` package's interface to the solvers, which multi-object trackers use."""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from .._runtime import Backend, choose_implementation
from ._problem import Scaling
from ._result import Status
from ._scipy import as_array
from ._solve import solve

_INFEASIBLE, _INVALID, _CPU = int(Status.INFEASIBLE), int(Status.INVALID), torch.device("cpu")


def lapjv(
    cost: ArrayLike,
    extend_cost: bool = False,
    cost_limit: float = math.inf,
    return_cost: bool = True,
    *,
    backend: Backend | None = None,
) -> tuple[Any, ...]:
    """Stand in for ``lap.lapjv``, on NumPy arrays: return the total, each row's column and each column's row.

    The indices are int32, with −1 for unmatched. Where several matchings are optimal, the one returned may
    differ from ``lap``'s. If every full matching holds +inf, the total is inf, and the matching holds as
    few as it can. NaN and −inf, for which ``lap`` has no defined result, raise a ``ValueError``.

    Args:
        cost: [N, M].
        extend_cost: Allows N ≠ M, as a ``cost_limit`` also does. The shorter side is then matched in full.
        cost_limit: What it costs to leave a row and a column unmatched. The total is of the pairs alone.
        return_cost: Whether the result starts with the total.

    Example:
        >>> total, x, y = lapjv([[0.25, 1.0, 0.5], [1.0, 0.9, 1.0]], extend_cost=True, cost_limit=0.8)
        >>> total, x.tolist(), y.tolist()
        (0.25, [0, -1], [0, -1, -1])
    """
    matrix = as_array(cost)
    if matrix.ndim != 2:
        raise ValueError("2-dimensional array expected")
    if not cost_limit > -math.inf:
        raise ValueError(f"cost_limit must be a number or +inf; got {cost_limit}.")
    n, m = matrix.shape
    if n != m and not extend_cost and cost_limit == math.inf:
        raise ValueError(
            "Square cost array expected. If cost is intentionally non-square, pass extend_cost=True."
        )
    if matrix.dtype != np.float32:
        matrix = matrix.astype(np.float64, copy=False)
    # In lap, a pair that costs exactly the limit can be matched.
    limit = math.nextafter(cost_limit, math.inf)
    status, total, lines = _solve(matrix, None if limit == math.inf else limit, backend)
    if status == _INVALID:
        raise ValueError("cost holds NaN or -inf.")
    if status == _INFEASIBLE:
        total, lines = math.inf, _solve(_with_finite_costs(matrix), None, backend)[2]
    return (total, lines[:n], lines[n:]) if return_cost else (lines[:n], lines[n:])


def _solve(
    matrix: NDArray[Any], limit: float | None, backend: Backend | None
) -> tuple[int, float, NDArray[np.int32]]:
    """Return the status, the total, and the rows' columns followed by the columns' rows."""
    n, m = matrix.shape
    if choose_implementation(backend, _CPU) == "cpu":
        import unmat.assignment._cpu as _cpu  # A relative import would add a microsecond to every call.

        # A longer call could keep Ctrl-C waiting.
        if n * m and max(n, m) <= _cpu.MAX_PATH_ROWS:
            (factor, bound, _, magnitude), lines = _scaling(min(n, m), limit), np.empty(n + m, np.int32)
            status, total = _cpu.paths.solve_one(matrix, factor, bound, magnitude, lines)
            return status, total, lines
    result = solve(torch.from_numpy(matrix), cost_limit=limit, check=False, backend=backend)
    return int(result.status), float(result.total), torch.cat([result.columns, result.rows]).int().numpy()


@functools.lru_cache  # Making it takes a tenth of a small call.
def _scaling(pairs: int, limit: float | None) -> Scaling:
    return Scaling.of(torch.float64, pairs, pairs, False, limit, 0.0)


def _with_finite_costs(matrix: NDArray[Any]) -> NDArray[np.float64]:
    """Make a forbidden pair dearer than any set of others."""
    is_finite = np.isfinite(matrix)
    finite = np.where(is_finite, matrix, 0).astype(np.float64)
    return np.where(is_finite, finite / (np.abs(finite).max() or 1), 2 * min(matrix.shape) + 1)
