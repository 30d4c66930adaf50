"""The auction on a sparse graph."""

from ..._flow.edges import Edges
from ..._runtime import Kernel, kernel_variants
from .._matching import Matching
from .graph import launch_on_graph


@kernel_variants()
def kernel() -> Kernel:
    return Kernel(__file__, "bid_on_graph")


def bid(edges: Edges, matching: Matching, epsilon: float, radius: float, rounds: int) -> None:
    words = 5 * len(matching.prices)
    launch_on_graph(kernel(), edges, matching, words, epsilon=epsilon, radius=radius, rounds=rounds)
