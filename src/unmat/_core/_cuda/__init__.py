"""The shared operators on a GPU."""

from .distances import squared_distances
from .hadamard_low import hadamard

__all__ = ["hadamard", "squared_distances"]
