"""The two solvers for sparse graphs."""

from .graph_auction import bid
from .graph_paths import augment

__all__ = ["augment", "bid"]
