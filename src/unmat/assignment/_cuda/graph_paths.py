"""Shortest augmenting paths on a sparse graph."""

from ..._runtime import Kernel, kernel_variants
from .._edges import Edges, Matching
from .graph import launch_on_graph


@kernel_variants()
def kernel() -> Kernel:
    return Kernel(__file__, "augment_on_graph")


def augment(edges: Edges, matching: Matching) -> None:
    words = 7 * len(matching.prices) + 3 * len(edges.rows) // 2
    launch_on_graph(kernel(), edges, matching, words)
