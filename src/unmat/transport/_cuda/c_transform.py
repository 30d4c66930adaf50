"""The c-transform of chosen lines, which the host need not know."""

import torch
from torch import Tensor

from ..._core.costs import unit_vectors
from ..._runtime import FLOAT_TYPES, Kernel, address, cdiv, contiguous, kernel_variants
from .._coupling import Field, Transform
from .._problem import COLUMNS, ROWS, Problem, Settings


@kernel_variants([(dtype,) for dtype in FLOAT_TYPES])
def kernel(cost: torch.dtype) -> Kernel:
    return Kernel(__file__, "c_transform", COST=cost)


def c_transform(
    rows: Problem, settings: Settings, chosen: Tensor, potentials: Tensor, field: Field | None
) -> Transform:
    """Transform the columns' ``potentials`` for the ``chosen`` rows."""
    (own, others, _, weights, scales), (batch, count, length) = rows, rows.shape
    if others is not None and settings.metric == "cosine":
        own, others = unit_vectors(own.double()), unit_vectors(others.double())
    if own.dtype not in FLOAT_TYPES or (others is not None and others.dtype != own.dtype):
        own, others = own.double(), None if others is None else others.double()
    arrays = dict.fromkeys(("terms", "own_factors", "other_factors", "dense"))
    minima = means = potentials.new_empty(batch, count)
    if field is not None:
        assert field.terms is not None
        factors = (None, None) if field.factors is None else (field.factors[ROWS], field.factors[COLUMNS].mT)
        parts, means = (field.terms[COLUMNS], *factors, field.dense), torch.empty_like(minima)
        arrays = {
            name: part if part is None else part.double().contiguous()
            for name, part in zip(arrays, parts, strict=True)
        }
    others, potentials = contiguous(None if others is None else others.mT), potentials.contiguous()
    by_own = own.stride()
    (variant := kernel(own.dtype)).bind(own.device, cdiv(batch * count, 4), 128)(
        chosen=chosen.data_ptr(), chosen_batch_stride=chosen.stride(0), chosen_line_stride=chosen.stride(1),
        own=own.data_ptr(), batch_stride=by_own[0], line_stride=by_own[1], entry_stride=by_own[2],
        others=address(others), potentials=potentials.data_ptr(), weights=address(weights),
        **{name: address(part) for name, part in arrays.items()}, minima=minima.data_ptr(),
        means=means.data_ptr(), problems=batch, lines=count, length=length, depth=own.shape[2],
        metric=getattr(variant.constants, settings.metric.upper() or "STORED"), quadratic=settings.quadratic,
        sign=-1 if settings.maximize else 1, cost_factor=0 if field is None else field.cost,
        epsilon=settings.epsilon, epsilon_scales=address(scales),
        rank=0 if field is None or field.factors is None else field.factors[ROWS].shape[2],
    )  # fmt: skip
    return Transform(minima, means if field is None or field.terms is None else means + field.terms[ROWS])
