"""What lattice offers the packages above it, beside its public names."""

from ._backend import Matrix, backend_for, pairs_by_expert
from ._cuda.codebook import code_defines
from ._cuda.encode_blocks import SEARCH_BYTES
from ._cuda.rounding import PACKED_WORDS_BYTES, rounding_defines
from ._encoding import UNITS, encode
from ._expert_ops import combine_experts, fixed_experts, multiply_experts, swiglu
from ._format import BLOCK, FINENESS, Rotation
from ._functions import checked_bits
from ._index import first_id
from ._index_ids import Ids
from ._layer_ops import coded_linears, fixed_linears
from ._matrix import check_matrix
from ._reranking import Rerank
from ._rounding import round_to_codes
from ._scoring import best_first

__all__ = [
    "BLOCK",
    "FINENESS",
    "PACKED_WORDS_BYTES",
    "SEARCH_BYTES",
    "UNITS",
    "Ids",
    "Matrix",
    "Rerank",
    "Rotation",
    "backend_for",
    "best_first",
    "check_matrix",
    "checked_bits",
    "code_defines",
    "coded_linears",
    "combine_experts",
    "encode",
    "first_id",
    "fixed_experts",
    "fixed_linears",
    "multiply_experts",
    "pairs_by_expert",
    "round_to_codes",
    "rounding_defines",
    "swiglu",
]
