"""The auction and augmenting paths on a sparse graph. The arrays are those of ``Edges`` and ``Matching``."""

import heapq

import numpy as np

from ..._core._cpu.distances import Array
from ..._runtime.cpu import jit


@jit
def _best_two(first: int, stop: int, targets: Array, costs: Array, prices: Array) -> tuple[float, float, int]:
    best, second, choice = np.inf, np.inf, first
    for edge in range(np.uint64(first), np.uint64(stop)):
        offer = costs[edge] + prices[np.uint32(targets[edge])]
        choice = int(np.int64(edge)) if offer < best else choice
        best, second = min(best, offer), min(second, max(best, offer))
    return best, second, choice


@jit
def undo_loose(
    starts: Array, targets: Array, costs: Array, columns: Array, owners: Array, paid: Array, prices: Array,
    epsilon: float, levels: Array,
) -> Array:  # fmt: skip
    """Find each row's least offer, undo the pairs over ε from it, and return the unmatched rows."""
    for i in range(len(columns)):
        levels[i], j = _best_two(starts[i], starts[i + 1], targets, costs, prices)[0], columns[i]
        if j >= 0 and paid[i] + prices[j] - levels[i] > epsilon:
            columns[i] = owners[j] = -1
    return np.flatnonzero(columns < 0)


@jit
def bid(
    starts: Array, targets: Array, costs: Array, columns: Array, owners: Array, paid: Array, prices: Array,
    epsilon: float, caps: Array, bidders: Array, rounds: int,
) -> Array:  # fmt: skip
    """Let each bidder in turn take its best column, unless that offer is past its cap. Returns those left."""
    count = len(bidders)
    for _ in range(rounds):
        if count == 0:
            break
        kept = 0
        for i in bidders[:count]:
            best, second, edge = _best_two(starts[i], starts[i + 1], targets, costs, prices)
            if best > caps[i]:
                continue
            j = targets[edge]
            prices[j] += min(second, caps[i]) - best + epsilon
            evicted, owners[j], columns[i], paid[i] = owners[j], i, j, costs[edge]
            if evicted >= 0:
                columns[evicted], bidders[kept] = -1, evicted
                kept += 1
        count = kept
    return bidders[:count]


@jit
def augment(
    starts: Array, targets: Array, costs: Array, columns: Array, owners: Array, paid: Array, prices: Array,
    rows: Array,
) -> bool:  # fmt: skip
    """Run Dijkstra's search from each of ``rows``. Returns False at the first that finds no vacant column."""
    distances, via = np.full(len(prices), np.inf), np.empty((len(prices), 2), np.int64)
    seen = np.empty(len(prices), np.int64)
    for start in rows:
        count = 0
        i, reached, level = start, 0.0, _best_two(starts[start], starts[start + 1], targets, costs, prices)[0]
        heap = [(0.0, 0) for _ in range(0)]
        while i >= 0:
            for edge in range(starts[i], starts[i + 1]):
                j = targets[edge]
                slack = max(costs[edge] + prices[j] - level, 0.0)
                if reached + slack < distances[j]:
                    if distances[j] == np.inf:
                        seen[count], count = j, count + 1
                    distances[j], via[j, 0], via[j, 1] = reached + slack, i, edge
                    heapq.heappush(heap, (reached + slack, j - len(prices) * (owners[j] < 0)))
            while heap and heap[0][0] > distances[heap[0][1]]:
                heapq.heappop(heap)
            if not heap:
                return False
            reached, j = heapq.heappop(heap)  # A vacant column has a negative number, so it wins ties.
            i = owners[j]
            level = paid[i] + prices[j]
        for other in seen[:count]:
            prices[other] += max(reached - distances[other], 0.0)
            distances[other] = np.inf
        j += len(prices)
        while j >= 0:
            i = owners[j] = via[j, 0]
            paid[i] = costs[via[j, 1]]
            columns[i], j = j, columns[i]
    return True
