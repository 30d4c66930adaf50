"""What sparse offers the packages above it, beside its public names."""

from ._arguments import (
    Shape,
    bad_index_error,
    check_matrix_shape,
    checked_coo,
    checked_indices,
    checked_sizes,
)
from ._files import read as read_file
from ._files import write as write_file
from ._growth import with_headroom
from ._keys import KeyLayout, count_cells, first_outside
from .reference import coo_tensor

__all__ = [
    "KeyLayout", "Shape", "bad_index_error", "check_matrix_shape", "checked_coo", "checked_indices",
    "checked_sizes", "coo_tensor", "count_cells", "first_outside", "read_file", "with_headroom", "write_file",
]  # fmt: skip
