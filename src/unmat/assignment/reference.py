"""Shortest augmenting paths in plain PyTorch: slow, exact, and meant to be read. Private.

Rows are matched one at a time. Throughout, ``cost[i, j] + prices[j] - levels[i]`` is never negative
for a matched row i, and is 0 at its column; an unmatched column has price 0. Once every row is
matched, that proves the matching optimal.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._core.costs import paired_costs
from ._problem import Masks, Scaling, Shape, Solver, failure, solve_parts, success
from ._result import Assignment, Status


def prepare(shape: Shape, dtype: torch.dtype, device: torch.device, scaling: Scaling) -> Solver:
    def solve_one(matrix: Tensor) -> Assignment:
        return _match(lambda i: matrix[i].double(), len(matrix), matrix.shape[1], scaling, device)

    def solve(cost: Tensor, rows: Tensor | None, cols: Tensor | None) -> Tensor:
        return solve_parts(shape, rows, cols, device, lambda parts: (solve_one(p.costs(cost)) for p in parts))

    return solve


prepare_waiting = prepare


def solve_implicit(q: Tensor, k: Tensor, metric: str, masks: Masks, scaling: Scaling) -> Tensor:
    def solve_one(x: Tensor, y: Tensor) -> Assignment:
        if not (x.isfinite().all() and y.isfinite().all()):
            return failure(Status.INVALID, len(x), len(y), q.device)
        return _match(lambda i: paired_costs(x[i], y, metric), len(x), len(y), scaling, q.device)

    shape = (len(q), q.shape[1], k.shape[1])
    return solve_parts(shape, *masks, q.device, lambda parts: (solve_one(*p.points(q, k)) for p in parts))


def _match(
    stored_row: Callable[[int], Tensor], n: int, m: int, scaling: Scaling, device: torch.device
) -> Assignment:
    for i in range(n):
        scaled = stored_row(i) * scaling.factor
        if not ((scaled > -math.inf) & (scaled.abs() <= scaling.magnitude)).all():
            return failure(Status.INVALID, n, m, device)

    def costs(i: int) -> Tensor:
        return (stored_row(i) * scaling.factor).clamp(max=scaling.limit)

    prices = torch.zeros(m, dtype=torch.float64, device=device)
    levels = torch.stack([costs(i).min() for i in range(n)])
    owners = torch.full((m,), -1, device=device)
    columns = [-1] * n
    for start in range(n):
        # Dijkstra's search over the slacks, until it reaches a column that nobody owns.
        distances = torch.full_like(prices, math.inf)
        via = torch.full_like(owners, start)
        scanned = torch.zeros_like(owners, dtype=torch.bool)
        i, reached = start, 0.0
        while i >= 0:
            through = reached + (costs(i) + prices - levels[i]).clamp(min=0)
            closer = (through < distances) & ~scanned
            distances, via = torch.where(closer, through, distances), torch.where(closer, i, via)
            reached = float(distances.masked_fill(scanned, math.inf).min())
            if reached == math.inf:
                return failure(Status.INFEASIBLE, n, m, device)
            nearest = (distances == reached) & ~scanned
            j = int((nearest * (1 + (owners < 0))).argmax())  # A tie goes to a vacant column.
            scanned[j] = True
            i = int(owners[j])

        # Raising the scanned prices makes the whole path tight.
        rises = torch.where(scanned, reached - distances, 0)
        prices += rises
        levels[owners[owners >= 0]] += rises[owners >= 0]
        levels[start] += reached

        # Each row on the path moves on to the column that it led to.
        while j >= 0:
            i = int(via[j])
            owners[j] = i
            columns[i], j = j, columns[i]

    paid = torch.stack([costs(i)[j] for i, j in enumerate(columns)])
    return success(torch.tensor(columns, device=device), paid, levels, prices, scaling)
