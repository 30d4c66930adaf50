"""What attention offers the packages above it, beside its public names."""

from ._arguments import checked_codec, checked_tokens
from ._cuda.attend_to_tokens import attend_to_list
from ._cuda.vectors import Vectors, vectors_fields
from ._state import COUNTS, LENGTH, Logits
from .reference import factors, weighted_mean

__all__ = [
    "COUNTS",
    "LENGTH",
    "Logits",
    "Vectors",
    "attend_to_list",
    "checked_codec",
    "checked_tokens",
    "factors",
    "vectors_fields",
    "weighted_mean",
]
