"""What lattice offers the packages above it, beside its public names."""

from . import _beam as beam
from ._backend import Matrix, backend_for, pairs_by_expert
from ._cuda.codebook import code_defines
from ._cuda.encode_blocks import SEARCH_BYTES, search_defines
from ._encoding import UNITS, encode
from ._expert_ops import combine_experts, fixed_experts, multiply_experts, swiglu
from ._format import BLOCK, FINENESS, Rotation
from ._functions import checked_bits
from ._layer_ops import coded_linears, fixed_linears
from ._matrix import check_matrix

__all__ = [
    "BLOCK",
    "FINENESS",
    "SEARCH_BYTES",
    "UNITS",
    "Matrix",
    "Rotation",
    "backend_for",
    "beam",
    "check_matrix",
    "checked_bits",
    "code_defines",
    "coded_linears",
    "combine_experts",
    "encode",
    "fixed_experts",
    "fixed_linears",
    "multiply_experts",
    "pairs_by_expert",
    "search_defines",
    "swiglu",
]
