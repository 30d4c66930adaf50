"""How an exact solver ended."""

from collections.abc import Sequence
from enum import IntEnum

from torch import Tensor


class Status(IntEnum):
    """How a problem ended."""

    OPTIMAL = 0
    WITHIN_TOLERANCE = 1
    INFEASIBLE = 2
    INVALID = 3


def first_failure(status: Tensor) -> tuple[Status, list[int]] | None:
    """Return the status of the first infeasible or invalid problem, and its index in the batch."""
    has_values = not status.is_meta and status.numel()
    if not has_values or int(status.max() if status.dim() else status) < Status.INFEASIBLE:
        return None
    index = (status >= Status.INFEASIBLE).nonzero()[0].tolist()
    return Status(int(status[tuple(index)])), index


def in_problem(index: Sequence[int]) -> str:
    """Word that index for an error."""
    return f" in problem {list(index)} of the batch" if index else ""
