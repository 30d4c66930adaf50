"""What lattice offers the packages above it, beside its public names."""

from ._encoding import encode
from ._format import BLOCK, Rotation
from ._functions import checked_bits
from ._matrix import check_matrix
from ._ops import coded_linear

__all__ = ["BLOCK", "Rotation", "check_matrix", "checked_bits", "coded_linear", "encode"]
