"""Shortest augmenting paths on a sparse graph."""

from ..._flow.edges import Edges
from ..._runtime import Kernel, kernel_variants
from .._matching import Matching
from .graph import launch_on_graph


@kernel_variants()
def kernel() -> Kernel:
    return Kernel(__file__, "augment_on_graph")


def augment(edges: Edges, matching: Matching) -> None:
    levels, (columns, order) = edges.least_offers(matching.prices), edges.columns.sort(stable=True)
    by_column = edges._replace(rows=edges.rows[order], columns=columns, costs=edges.costs[order])
    words = 6 * len(levels) + 3 * len(order) // 2
    launch_on_graph(kernel(), by_column, matching, words, levels=levels.data_ptr())
