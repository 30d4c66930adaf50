"""The start of the CPU's paths: Jonker and Volgenant's augmenting row reduction, an auction with ε = 0."""

import numpy as np

from ..._core._cpu.distances import Array
from ..._runtime.cpu import jit
from .._result import Status
from .offers import best_offers, padded

_OPTIMAL, _INFEASIBLE, _INVALID = int(Status.OPTIMAL), int(Status.INFEASIBLE), int(Status.INVALID)

# A price stays within this many times its bidder's cost. A sentinel as a price would round small costs away.
LEVERAGE = 256.0
_MAX_COST = 1e280  # beyond which that multiple could overflow
# Bidding can go on for ever, so it ends after this many bids with no new match, or so many a row.
_PATIENCE, _MAX_BIDS_PER_ROW = 64, 16


@jit
def match_by_bids(
    stored: Array,
    factor: float,
    limit: float,
    magnitude: float,
    leverage: float,
    columns: Array,
    levels: Array,
    prices: Array,
) -> tuple[int, int]:
    """Have each row take its best column, and raise its price until the next best is as good.

    Nothing is matched at first. Afterwards no offer is below its row's level, and a matched row's is at it.
    A row with a choice waits, so that it takes nothing that another needs. With no ``leverage``, no price
    rises and no row loses its column.

    Returns the status as far as that shows it, and how many rows found their first column taken.
    """
    n, m = stored.shape
    owners, bidders, quotes = np.full(m, -1), np.arange(n), padded(prices)
    status, clashes, count, bids, last_match = _OPTIMAL, 0, n, 0, 0
    while count and bids - last_match < min(_PATIENCE, n) and bids < _MAX_BIDS_PER_ROW * n:
        outbid = 0  # They wait for the next round, so that the processor can overlap one bid with the next.
        for k in range(count):
            row = bidders[k]
            best, second, column = best_offers(stored, row, quotes, factor, limit, magnitude)
            levels[row], columns[row], bids = best, -1, bids + 1
            if not abs(best) < np.inf:
                status = max(status, _INVALID if best < 0 else _INFEASIBLE)
            elif best < second:
                cost, owner = min(stored[row, column] * factor, limit), owners[column]
                price = min(min(second, limit) - cost, leverage * min(abs(cost), _MAX_COST), magnitude)
                clashes += owner >= 0 and bids <= n
                if owner < 0 or price > prices[column]:
                    prices[column] = quotes[column] = max(price, prices[column])
                    owners[column], columns[row], levels[row] = row, column, cost + prices[column]
                    bidders[outbid], outbid = owner, outbid + (owner >= 0)
                    last_match = bids if owner < 0 else last_match
        count = outbid if status == _OPTIMAL else 0
    for k in range(count):
        columns[bidders[k]] = -1
    return status, clashes
