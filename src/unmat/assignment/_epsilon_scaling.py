"""Solves a square graph by an auction at a falling ε. Shortest paths take each level's last rows."""

from typing import NamedTuple

from .._flow.edges import Edges
from ._matching import GraphSolvers, Matching, auction_rounds, empty_matching
from ._problem import NEGLIGIBLE

_SCALING = 8  # of ε, from one level to the next
_FIRST_RADIUS, _RADIUS = 64, 4096  # how far a row bids, in ε. A row with one edge bids all of it.
_HIDDEN = 1000  # A first ε of so many times what the rows pay came from unused sentinels.


class Goal(NamedTuple):
    """Bounds on the gap that ends a solve, which is otherwise a negligible share of the total."""

    tolerated: float
    most: float


def match_in_full(edges: Edges, solvers: GraphSolvers, goal: Goal) -> Matching | None:
    """Return the optimum, or None if the graph has no full matching."""
    size, device = len(edges.starts) - 1, edges.costs.device
    matching = empty_matching(size, device)
    least_costs = edges.least_offers(matching.prices)
    epsilon = first = float((edges.costs - least_costs[edges.rows]).mean()) / 4
    while epsilon > float(matching.prices.max()) * 2.0**-48:
        radius = min(_FIRST_RADIUS * first, _RADIUS * epsilon)
        solvers.bid(edges, matching, epsilon, radius, auction_rounds(size))
        if not _complete(edges, solvers, matching):
            return None
        matching.prices.sub_(matching.prices.min())
        allowed = max(goal.tolerated, min(goal.most, NEGLIGIBLE * float(matching.paid.abs().sum())))
        outlays = matching.paid + matching.prices[matching.columns]
        rounding = 2.0**-52 * matching.prices.sum()
        if (outlays - edges.least_offers(matching.prices)).sum() + rounding <= allowed:
            return matching
        epsilon /= _SCALING
        if first > _HIDDEN * (spread := float((matching.paid - least_costs).mean())):
            matching, epsilon, first = empty_matching(size, device), spread, spread
    # The prices would round the bids away. Paths alone raise them no more than they must.
    matching = empty_matching(size, device)
    return matching if _complete(edges, solvers, matching) else None


def _complete(edges: Edges, solvers: GraphSolvers, matching: Matching) -> bool:
    if (matching.columns < 0).any():
        solvers.augment(edges, matching)
    return not (matching.columns < 0).any()
