"""What the launches that write vectors' digits share."""

from typing import NamedTuple

from ..._runtime import Launch
from .._backend import Sizes

CLUSTERS, FIXED_BYTES, _TERM_BYTES = (1, 2, 4, 8), 256, 16


class Preparation(NamedTuple):
    """The launch, and where its fields lie in the scratch."""

    launch: Launch
    places: dict[str, int]
    scratch_bytes: int


def lay_out(sizes: Sizes, columns: int, length: int) -> tuple[dict[str, int], int]:
    """Return the places and the end of so many ``columns`` of digits in all, and of their terms."""
    terms = columns * length
    return {"digits": 0, "terms": terms}, terms + _TERM_BYTES * columns // sizes.dtype.itemsize


def largest_cluster(most: int) -> int:
    """Round down to a size that there is."""
    return max(size for size in CLUSTERS if size <= max(most, 1))
