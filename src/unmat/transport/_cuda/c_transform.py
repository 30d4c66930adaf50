"""The c-transform of chosen lines, which the host need not know."""

import torch
from torch import Tensor

from ..._core.costs import unit_vectors
from ..._runtime import FLOAT_TYPES, Fields, Kernel, address, cdiv, kernel_variants
from .._coupling import Field, Transform
from .._problem import COLUMNS, ROWS, Problem, Settings

_OF_FIELD = ("terms", "own_factors", "other_factors", "dense")


@kernel_variants([(dtype,) for dtype in FLOAT_TYPES])
def kernel(cost: torch.dtype) -> Kernel:
    return Kernel(__file__, "c_transform", COST=cost)


def comparable(rows: Problem, settings: Settings) -> tuple[Tensor, Tensor | None]:
    """Return the costs, or the rows' points and the columns' [B, D, M], as ``c_transform.cuh`` reads them."""
    own, others = rows.first, rows.second
    if others is not None and settings.metric == "cosine":
        own, others = unit_vectors(own.double()), unit_vectors(others.double())
    if own.dtype not in FLOAT_TYPES or (others is not None and others.dtype != own.dtype):
        own, others = own.double(), None if others is None else others.double()
    return own, None if others is None else others.mT.contiguous()


def costs_fields(rows: Problem, own: Tensor, others: Tensor | None) -> Fields:
    """Return the fields of ``LinesArgs`` that tell where those and the weights are."""
    batch_stride, line_stride, entry_stride = own.stride()
    return {
        "own": own.data_ptr(), "batch_stride": batch_stride, "line_stride": line_stride,
        "entry_stride": entry_stride, "others": address(others), "weights": address(rows.b),
        "depth": own.shape[2], "epsilon_scales": address(rows.scales),
    }  # fmt: skip


def fixed_fields(variant: Kernel, lines: int, length: int, settings: Settings) -> Fields:
    """Return those that the sizes and the settings fix, with no field."""
    return dict(
        dict.fromkeys((*_OF_FIELD, "rank", "cost_factor"), 0), lines=lines, length=length,
        metric=getattr(variant.constants, settings.metric.upper() or "STORED"), quadratic=settings.quadratic,
        sign=-1 if settings.maximize else 1, epsilon=settings.epsilon,
    )  # fmt: skip


def c_transform(
    rows: Problem, settings: Settings, chosen: Tensor, potentials: Tensor, field: Field | None
) -> Transform:
    """Transform the columns' ``potentials`` for the ``chosen`` rows."""
    (own, others), (batch, count, length) = comparable(rows, settings), rows.shape
    variant, potentials = kernel(own.dtype), potentials.contiguous()
    fields = fixed_fields(variant, count, length, settings) | costs_fields(rows, own, others)
    minima = means = potentials.new_empty(batch, count)
    if field is not None:
        assert field.terms is not None
        factors = (None, None) if field.factors is None else (field.factors[ROWS], field.factors[COLUMNS].mT)
        given, means = (field.terms[COLUMNS], *factors, field.dense), torch.empty_like(minima)
        parts = [None if part is None else part.double().contiguous() for part in given]
        fields.update(zip(_OF_FIELD, map(address, parts), strict=True), cost_factor=field.cost)
        fields["rank"] = 0 if field.factors is None else field.factors[ROWS].shape[2]
    variant.bind(own.device, cdiv(batch * count, 4), 128, **fields)(
        chosen=chosen.data_ptr(), chosen_batch_stride=chosen.stride(0), chosen_line_stride=chosen.stride(1),
        potentials=potentials.data_ptr(), potentials_stride=length, minima=minima.data_ptr(),
        means=means.data_ptr(), problems=batch,
    )  # fmt: skip
    return Transform(minima, means if field is None or field.terms is None else means + field.terms[ROWS])
