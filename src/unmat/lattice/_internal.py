"""What lattice offers the packages above it, beside its public names."""

from ._backend import Matrix, pairs_by_expert
from ._encoding import encode
from ._expert_ops import combine_experts, fixed_experts, multiply_experts, swiglu
from ._format import BLOCK, Rotation
from ._functions import checked_bits
from ._layer_ops import coded_linears, fixed_linears
from ._matrix import check_matrix

__all__ = [
    "BLOCK",
    "Matrix",
    "Rotation",
    "check_matrix",
    "checked_bits",
    "coded_linears",
    "combine_experts",
    "encode",
    "fixed_experts",
    "fixed_linears",
    "multiply_experts",
    "pairs_by_expert",
    "swiglu",
]
