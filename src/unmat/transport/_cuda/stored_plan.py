"""Builds and sums the plan of stored costs in one kernel, where tiles would take ten passes."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._runtime import (
    FLOAT_TYPES,
    Kernel,
    Launch,
    address,
    allocator,
    cdiv,
    contiguous,
    kernel_variants,
    next_power_of_two,
    per_shape,
)
from .._coupling import Field, TiledCoupling, Totals
from .._problem import COLUMNS, ROWS, Problem, Settings
from .c_transform import c_transform, costs_fields
from .far_lines import add_differences
from .objective import bind as bind_objective
from .objective import objective

_THREADS = 256


@kernel_variants([(dtype,) for dtype in FLOAT_TYPES])
def kernel(cost: torch.dtype) -> Kernel:
    return Kernel(__file__, "make_plan_rows", COST=cost)


@per_shape
def _bind(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Launch:
    (batch, n, m), lanes = shape, min(32, next_power_of_two(shape[2] // 16))
    return kernel(dtype).bind(
        device, cdiv(batch * n * lanes, _THREADS), _THREADS, problems=batch, rows=n, cols=m, lanes=lanes,
        batch_stride=strides[0], row_stride=strides[1], col_stride=strides[2],
    )  # fmt: skip


def bind_objective_and_plan(
    shape: tuple[int, int, int], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device,
    settings: Settings,
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:  # fmt: skip
    """Return both from the costs and the packed solution, for balanced Sinkhorn with uniform weights.

    A small training step is all host time, and a ``KernelCoupling`` would work these fields out at each.
    """
    (_, n, m), like = shape, torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    unused = "own", "epsilon_scales", "scales", "scales_stride", "row_terms", "col_terms", "sums", "quadratic"
    launch = _bind(shape, strides, dtype, device).with_fields(
        **dict.fromkeys(unused, 0), biases_stride=n + m + 2, epsilon=settings.epsilon, of_plan=True,
        cost_factor=0, wide=dtype is torch.float64,
    ).packed("costs", "biases", "matrix")  # fmt: skip
    known = costs_fields(Problem(like, None, None, None), like, None)
    del known["own"]
    value = bind_objective(
        shape, dtype, dtype, device, settings, dtype, **known, potentials_stride=n + m + 2, row_weights=0
    )
    new_plan = allocator(shape, dtype, device)

    def both(cost: Tensor, packed: Tensor) -> tuple[Tensor, Tensor]:
        costs, g, plan = cost.data_ptr(), packed.data_ptr() + 8 * n, new_plan()
        launch.queue({"costs": costs, "biases": g, "matrix": plan.data_ptr()})
        return value({"own": costs, "potentials": g}), plan

    return both


class KernelCoupling(TiledCoupling):
    """Leaves to tiles the columns' totals, points, and what involves a product or another matrix."""

    transform_kernel, add_differences = staticmethod(c_transform), staticmethod(add_differences)
    objective_kernel = staticmethod(objective)

    def _takes(self, field: Field | None) -> bool:
        plain = field is None or (field.factors is None and field.dense is None)
        return plain and self.problem.second is None and self.problem.first.dtype in FLOAT_TYPES

    def _weigh(self, of_plan: bool, field: Field | None, result: Tensor, scale: Tensor | None) -> Tensor:
        """Fill ``result`` with the matrix, or with its rows' sums."""
        (cost, _, a, _, scales), settings, is_matrix = self.problem, self.settings, result.dim() == 3
        if a is None and settings.relax is None and not settings.quadratic:
            own, biases, skipped = (
                None,
                self.packed.contiguous(),
                cost.shape[1],
            )  # Rows are scaled afresh, so g will do.
        else:
            own, biases, skipped = self.row_numbers().contiguous(), self.bias(COLUMNS).contiguous(), 0
        terms = (None, None) if field is None else field.terms or map(torch.zeros_like, self.weights)
        row_terms, col_terms = map(contiguous, terms)
        _bind(cost.shape, cost.stride(), cost.dtype, cost.device).queue({
            "costs": cost.data_ptr(), "own": address(own), "epsilon_scales": address(scales),
            "biases": biases.data_ptr() + 8 * skipped, "biases_stride": biases.shape[1],
            "scales": address(scale), "scales_stride": 0 if scale is None else scale.stride(0),
            "row_terms": address(row_terms), "col_terms": address(col_terms),
            "matrix": result.data_ptr() * is_matrix, "sums": result.data_ptr() * (not is_matrix),
            "epsilon": settings.epsilon, "quadratic": settings.quadratic, "of_plan": of_plan,
            "cost_factor": 0 if field is None else field.cost, "wide": result.dtype is torch.float64,
        })  # fmt: skip
        return result

    def totals(
        self, side: int, of_plan: bool, field: Field | None = None, values: Tensor | None = None
    ) -> Totals:
        if side == ROWS and values is None and self._takes(field):
            return Totals(
                self._weigh(of_plan, field, self.packed.new_empty(self.problem.shape[:2]), None), None
            )
        return super().totals(side, of_plan, field, values)

    def matrix(
        self, of_plan: bool, field: Field | None, dtype: torch.dtype, scale: Tensor | None = None
    ) -> Tensor:
        if not self._takes(field):
            return super().matrix(of_plan, field, dtype, scale)
        wide = dtype if dtype is torch.float64 else torch.float32
        matrix = self._weigh(of_plan, field, self.packed.new_empty(self.problem.shape, dtype=wide), scale)
        return matrix if dtype is wide else matrix.to(dtype)
