"""Nested-lattice codes at 1 to 4 bits a weight, and products that read the codes directly."""

from ._functions import inner_products, matmul, quantize
from ._matrix import LatticeMatrix
from ._search import search

__all__ = ["LatticeMatrix", "inner_products", "matmul", "quantize", "search"]
