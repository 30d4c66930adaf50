"""Nested-lattice codes on a GPU."""

from .decode_nested import decode
from .dot_nested import dot
from .encode_nested import encode
from .nearest import nearest_points

__all__ = ["decode", "dot", "encode", "nearest_points"]
