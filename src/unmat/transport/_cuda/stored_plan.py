"""Builds and sums the plan of stored costs in one kernel, where tiles would take ten passes."""

import torch
from torch import Tensor

from ..._runtime import FLOAT_TYPES, Kernel, address, cdiv, contiguous, kernel_variants, next_power_of_two
from .._coupling import Field, TiledCoupling, Totals
from .._problem import COLUMNS, ROWS
from .c_transform import c_transform
from .far_lines import add_differences

_THREADS = 256


@kernel_variants([(dtype,) for dtype in FLOAT_TYPES])
def kernel(cost: torch.dtype) -> Kernel:
    return Kernel(__file__, "make_plan_rows", COST=cost)


class KernelCoupling(TiledCoupling):
    """Leaves to tiles the columns' totals, points, and what involves a product or another matrix."""

    transform_kernel, add_differences = staticmethod(c_transform), staticmethod(add_differences)

    def _takes(self, field: Field | None) -> bool:
        plain = field is None or (field.factors is None and field.dense is None)
        return plain and self.problem.second is None and self.problem.first.dtype in FLOAT_TYPES

    def _weigh(
        self, of_plan: bool, field: Field | None, matrix: Tensor | None, scale: Tensor | None
    ) -> Tensor:
        (batch, n, m), cost, settings = self.problem.shape, self.problem.first, self.settings
        terms = (None, None) if field is None else field.terms or map(torch.zeros_like, self.weights)
        own, biases, row_terms, col_terms, scale = map(
            contiguous, (self.row_numbers(), self.bias(COLUMNS), *terms, scale)
        )
        sums, lanes = self.packed.new_empty(batch, n), min(32, next_power_of_two(m // 16))
        strides = cost.stride()
        kernel(cost.dtype).bind(cost.device, cdiv(batch * n * lanes, _THREADS), _THREADS)(
            costs=cost.data_ptr(), batch_stride=strides[0], row_stride=strides[1], col_stride=strides[2],
            own=address(own), biases=address(biases), scales=address(scale),
            epsilon_scales=address(self.problem.scales),
            row_terms=address(row_terms), col_terms=address(col_terms),
            matrix=address(matrix), wide=matrix is not None and matrix.dtype == torch.float64,
            sums=sums.data_ptr(), problems=batch, rows=n, cols=m, lanes=lanes, epsilon=settings.epsilon,
            quadratic=settings.quadratic, of_plan=of_plan, cost_factor=0 if field is None else field.cost,
        )  # fmt: skip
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
