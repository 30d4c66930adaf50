"""Chooses between the CPU's two solvers on a large stored matrix, by running both."""

from collections.abc import Iterator

import numpy as np
import torch

from ..._core._cpu.distances import Array
from ..._flow._cpu.sources import MatrixEdges
from ..._runtime.cpu import WORK_PER_CALL, stop_if_cancelled
from .._problem import Scaling, failure, success
from .._result import Assignment, Status
from .bids import match_by_bids
from .lists import ListSolver, Overtaken
from .paths import match_rows

# Random costs need fewer passes than this to make their lists, and real points hundreds.
PASSES_BEFORE_EDGES = PASSES_BEFORE_RACE = 6
_FEW_CLASHES = 1 / 16  # Random costs give twice as many.
_STEPS_PER_LISTING = 5  # of a search, in the time that it takes to list one row


class Race:
    """Solves by candidate lists and, if they need many passes, by paths too, in equal turns.

    Some structured costs (triangular, infeasible, mostly at a limit) keep the lists busy but are easy
    for paths, and others the reverse. A race takes at most about twice as long as the better one.
    """

    def __init__(self, matrix: Array, scaling: Scaling) -> None:
        self.matrix, self.scaling, (n, m) = matrix, scaling, matrix.shape
        self.columns, self.levels, self.prices = np.full(n, -1), np.empty(0), np.zeros(m)
        self.credit = -PASSES_BEFORE_RACE * n * _STEPS_PER_LISTING

    def _match_cheapest(self, columns: Array, levels: Array) -> tuple[int, int]:
        """Give the first rows their cheapest columns, in one pass. Returns the status and the clashes."""
        (factor, limit, _, magnitude), some = self.scaling, self.matrix[: len(columns)]
        status, clashes = match_by_bids(some, factor, limit, magnitude, 0.0, columns, levels, self.prices)
        return status, clashes

    def _tiles(self, rows: Array) -> Iterator[tuple[Array, Array, Array]]:
        yield rows, self.matrix, rows
        self.credit += len(rows) * _STEPS_PER_LISTING
        if self.credit <= 0:
            return
        factor, limit, _, _ = self.scaling
        if len(self.levels) == 0:
            self.levels = np.empty(len(self.columns))
            self._match_cheapest(self.columns, self.levels)
        while self.credit > 0:
            stop_if_cancelled()
            most = float(min(self.credit, 4 * WORK_PER_CALL // len(self.prices)))
            steps = match_rows(self.matrix, factor, limit, self.columns, self.levels, self.prices, most)
            self.credit -= steps
            if steps < 0 or (self.columns >= 0).all():
                raise Overtaken(self._result())

    def _result(self) -> Assignment:
        n, m = self.matrix.shape
        if (self.columns < 0).any():
            return failure(Status.INFEASIBLE, n, m, torch.device("cpu"))
        stored = self.matrix[np.arange(n), self.columns].astype(np.float64)
        paid = np.minimum(stored * self.scaling.factor, self.scaling.limit)
        columns, costs, levels, prices = map(torch.from_numpy, (self.columns, paid, self.levels, self.prices))
        return success(columns, costs, levels, prices, self.scaling)

    def _is_nearly_greedy(self) -> bool:
        """Judge by a quarter of the rows whether most have their cheapest column to themselves."""
        some = len(self.matrix) // 4
        return bool(self._match_cheapest(np.full(some, -1), np.empty(some))[1] < _FEW_CLASHES * some)

    def _finish_by_paths(self) -> bool:
        """Give the paths a start of a few steps a row. Returns whether that was enough."""
        (factor, limit, _, _), self.levels = self.scaling, np.empty(len(self.columns))
        status, _ = self._match_cheapest(self.columns, self.levels)
        if status != Status.OPTIMAL:
            return False
        most = float(min(_STEPS_PER_LISTING * len(self.columns), 4 * WORK_PER_CALL // len(self.prices)))
        match_rows(self.matrix, factor, limit, self.columns, self.levels, self.prices, most)
        return bool((self.columns >= 0).all())

    def solve(self, threaded: bool) -> Assignment:
        if self._is_nearly_greedy() and self._finish_by_paths():
            return self._result()
        (n, m), edges = self.matrix.shape, MatrixEdges(self.matrix, self.scaling.factor, threaded)
        return ListSolver(n, m, self._tiles, edges, PASSES_BEFORE_EDGES, self.scaling, threaded).solve()
