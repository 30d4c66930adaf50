"""Builds and sums the plan of stored costs in one kernel, where tiles would take ten passes."""

import torch
from torch import Tensor

from .._runtime import launch
from .._runtime.memory import address
from . import _cuda_tasks as tasks
from ._coupling import Field, TiledCoupling, Totals
from ._cuda_plans import power_of_two_above
from ._problem import COLUMNS, ROWS

_THREADS = 256


class RowCoupling(TiledCoupling):
    """Leaves to tiles only the columns' totals, and what involves a product or another matrix."""

    def _takes(self, field: Field | None) -> bool:
        plain = field is None or (field.factors is None and field.dense is None)
        return plain and self.problem.first.dtype in launch.FLOAT_TYPES

    def _weigh(
        self, of_plan: bool, field: Field | None, matrix: Tensor | None, scale: Tensor | None
    ) -> Tensor:
        (batch, n, m), cost, settings = self.problem.shape, self.problem.first, self.settings
        terms = (None, None) if field is None else field.terms or map(torch.zeros_like, self.weights)
        given = (self.row_numbers(), self.bias(COLUMNS), *terms, scale)
        vectors = [None if vector is None else vector.contiguous() for vector in given]
        sums, lanes = self.packed.new_empty(batch, n), min(32, power_of_two_above(m // 16))
        fields = (
            *map(address, (cost, *vectors, matrix, sums)),
            *(*cost.stride(), batch, n, m, lanes, matrix is not None and matrix.dtype == torch.float64),
            *(settings.quadratic, of_plan, 0 if field is None else field.cost, settings.epsilon),
        )
        tasks.WEIGH_ROWS[cost.dtype].launch(
            cost.device, -(-batch * n * lanes // _THREADS), _THREADS, 0, fields
        )
        return sums

    def totals(
        self, side: int, of_plan: bool, field: Field | None = None, values: Tensor | None = None
    ) -> Totals:
        if side == ROWS and values is None and self._takes(field):
            return Totals(self._weigh(of_plan, field, None, None), None)
        return super().totals(side, of_plan, field, values)

    def matrix(
        self, of_plan: bool, field: Field | None, dtype: torch.dtype, scale: Tensor | None = None
    ) -> Tensor:
        if not self._takes(field):
            return super().matrix(of_plan, field, dtype, scale)
        matrix = self.packed.new_empty(self.problem.shape, dtype=torch.promote_types(dtype, torch.float32))
        self._weigh(of_plan, field, matrix, scale)
        return matrix.to(dtype)
