"""Solves a square graph by an auction at a falling ε. Shortest paths take each level's last rows."""

from typing import NamedTuple

from .._flow.edges import Edges
from ._matching import GraphSolvers, Matching, auction_rounds, empty_matching
from ._problem import NEGLIGIBLE

_SCALING, _RADIUS = 8, 64  # of ε, from one level to the next; and how far a row bids, in ε


class Goal(NamedTuple):
    """Bounds on the gap that ends a solve, which is otherwise a negligible share of the total."""

    tolerated: float
    most: float


def match_in_full(edges: Edges, solvers: GraphSolvers, goal: Goal) -> Matching | None:
    """Return the optimum, or None if the graph has no full matching."""
    size = len(edges.starts) - 1
    matching = empty_matching(size, edges.costs.device)
    epsilon = float((edges.costs - edges.least_offers(matching.prices)[edges.rows]).mean()) / 4
    while epsilon > float(matching.prices.max()) * 2.0**-48:
        solvers.bid(edges, matching, epsilon, _RADIUS * epsilon, auction_rounds(size))
        if not _complete(edges, solvers, matching):
            return None
        matching.prices.sub_(matching.prices.min())
        allowed = max(goal.tolerated, min(goal.most, NEGLIGIBLE * float(matching.paid.abs().sum())))
        outlays = matching.paid + matching.prices[matching.columns]
        rounding = 2.0**-52 * matching.prices.sum()
        if (outlays - edges.least_offers(matching.prices)).sum() + rounding <= allowed:
            return matching
        epsilon /= _SCALING
    # The prices would round the bids away. Paths alone raise them no more than they must.
    matching = empty_matching(size, edges.costs.device)
    return matching if _complete(edges, solvers, matching) else None


def _complete(edges: Edges, solvers: GraphSolvers, matching: Matching) -> bool:
    if (matching.columns < 0).any():
        solvers.augment(edges, matching)
    return not (matching.columns < 0).any()
