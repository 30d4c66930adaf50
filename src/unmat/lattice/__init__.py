"""Nested-lattice codes at 1 to 4 bits a weight, and products that read the codes directly."""

from ._functions import inner_products, matmul, quantize
from ._index import LatticeIndex
from ._matrix import LatticeMatrix
from ._nested.quantizer import HierarchicalQuantizer, nearest_point
from ._search import search

__all__ = [
    "HierarchicalQuantizer",
    "LatticeIndex",
    "LatticeMatrix",
    "inner_products",
    "matmul",
    "nearest_point",
    "quantize",
    "search",
]
