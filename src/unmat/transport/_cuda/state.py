"""The constants and fields of ``state.cuh``, and of the two methods."""

import torch

from ..._runtime import FLOAT_TYPES, Constants, Fields
from .._problem import COLUMNS, ROWS, Settings

# By whether the method is dual ascent
METHODS = {False: "Sinkhorn", True: "Ascent"}
SOURCES = {False: Constants("transport/_cuda/sinkhorn.cuh"), True: Constants("transport/_cuda/ascent.cuh")}
# The dtypes of the costs and of Sinkhorn's exponentials. Points give float64 costs at any precision.
PRECISIONS = [*((dtype, torch.float32) for dtype in FLOAT_TYPES), (torch.float64, torch.float64)]


def stopping_fields(settings: Settings) -> Fields:
    """Return those that hold for a whole solve."""
    return dict(
        last_round=settings.max_iterations, update=settings.update,
        tolerance=-1.0 if settings.tolerance is None else settings.tolerance,
        row_inverse_relax=1 / settings.penalty(ROWS), col_inverse_relax=1 / settings.penalty(COLUMNS),
    )  # fmt: skip
