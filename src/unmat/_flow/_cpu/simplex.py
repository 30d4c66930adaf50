"""The network simplex method, on the arrays of one problem's ``Network`` and ``Forest``.

One more node is the parent of all the roots. A ring links the nodes in preorder, so that a subtree is a run
of it, which can be walked with no branch to mispredict.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from ..._core._cpu.distances import Array
from ..._runtime.cpu import jit
from ..network import DUST_BITS, ROUNDING

assert (DUST_BITS, ROUNDING) == (38, 2.0**-44)
_GROWTH, _LEAST_REACH, _MOST_POLISHES = 8, 2.0**-1022, 3
_signed: Any = np.int64  # Numba would join a signed and an unsigned integer as a float.
_UNLIMITED, _COLUMN_BITS = 2**63 - 1, 2**24 - 1
# Counting references to a problem's arrays would take as long as a small pivot.
_jit_without_counts = functools.partial(jit, _nrt=False)


class _Problem(NamedTuple):
    n: int
    m: int
    unit_rows: int
    least_gain: float
    costs: Array
    rows: Array  # empty for all pairs
    columns: Array
    demands: Array
    full: Array
    edges: Array
    flows: Array
    potentials: Array
    parents: Array  # uint32 [N + M + 1], as are the rest
    sizes: Array  # of subtrees
    following: Array
    preceding: Array
    run: Array  # a subtree's nodes, while it moves
    places: Array  # theirs in it


@register_jitable(_nrt=False)
def _negligible(problem: _Problem, level: float, price: float) -> float:
    return problem.least_gain + ROUNDING * (abs(level) + abs(price))


@register_jitable(_nrt=False)
def _link(problem: _Problem, first: int, second: int) -> None:
    problem.following[first], problem.preceding[second] = second, first


@_jit_without_counts
def _plant(problem: _Problem) -> None:
    """Find the sizes and the ring. Nodes are taken once all their children have been."""
    parents, sizes, order, waiting = problem.parents, problem.sizes, problem.run, problem.places
    top, count = len(problem.flows), 0
    for node in range(top + 1):
        sizes[node], waiting[node] = 1, 0
    for node in range(top):
        waiting[parents[node]] += 1
    for leaf in range(top):
        node = leaf if sizes[leaf] == 1 else top
        while node != top and waiting[node] == 0:
            order[count], parent, count = node, _signed(parents[node]), count + 1
            sizes[parent] += sizes[node]
            waiting[parent] -= 1
            node = parent
    _link(problem, top, top)
    for at in range(top - 1, -1, -1):
        _link(problem, order[at], problem.following[parents[order[at]]])
        _link(problem, parents[order[at]], order[at])


@_jit_without_counts
def _descend(problem: _Problem) -> None:
    """Work out the potentials from the roots, which clears their rounding."""
    potentials, top = problem.potentials, len(problem.flows)
    node = problem.following[top]
    while node != top:
        if problem.parents[node] != top:
            cost = problem.costs[problem.edges[node]]
            potentials[node] = potentials[problem.parents[node]] + (cost if node < problem.n else -cost)
        node = problem.following[node]


@register_jitable(_nrt=False)
def _ends(problem: _Problem, edge: int) -> tuple[int, int]:
    if len(problem.rows):
        return _signed(problem.rows[edge]), problem.n + problem.columns[edge]
    row = _signed(np.uint32(edge) // np.uint32(problem.m))
    return row, problem.n + edge - row * problem.m


@_jit_without_counts
def _price_edges(problem: _Problem, edge: int, block: int) -> tuple[int, int]:
    """Return the best edge of the first block from ``edge`` on that has any, or -1; and where to go on."""
    costs, potentials, full, best, best_edge = problem.costs, problem.potentials, problem.full, 0.0, -1
    for _ in range(0, len(costs) + block, block):
        for at in range(edge, min(edge + block, len(costs))):
            i, j = _ends(problem, np.uint32(at))
            level, price = potentials[np.uint32(i)], potentials[np.uint32(j)]
            gain = level - (costs[np.uint32(at)] + price)
            gain = -gain if len(full) and full[at] else gain
            if gain > best and gain > _negligible(problem, level, price):
                best, best_edge = gain, at
        edge = edge + block if edge + block < len(costs) else 0
        if best_edge >= 0:
            break
    return best_edge, edge


@register_jitable(_nrt=False)
def _best_of_row(costs: Array, prices: Array, level: float) -> np.int64:
    """Return the greatest gain's bits, with its column in the low ones. Only integers' maxima vectorise."""
    best = np.int64(0)
    for j in range(len(costs)):
        best = max(best, np.float64(level - (costs[j] + prices[j])).view(np.int64) & ~_COLUMN_BITS | j)
    return best


@_jit_without_counts
def _price_rows(problem: _Problem, row: int, block: int) -> tuple[int, int]:
    """The same for all pairs with no unit edges, from a row on."""
    n, m, costs, potentials = problem.n, problem.m, problem.costs, problem.potentials
    prices, best, best_edge = potentials[n:], 0.0, -1
    for count in range(n):
        found = _best_of_row(costs[row * m : (row + 1) * m], prices, potentials[row])
        gain, j = np.int64(found & ~_COLUMN_BITS).view(np.float64), found & _COLUMN_BITS
        if gain > best and gain > _negligible(problem, potentials[row], prices[j]):
            best, best_edge = gain, row * m + j
        row = row + 1 if row + 1 < n else 0
        if best_edge >= 0 and (count + 1) * m >= block:
            break
    return best_edge, row


@_jit_without_counts
def _rehang(
    problem: _Problem, leaving: int, node: int, parent: int, flow: int, edge: int, shift: float
) -> None:
    """Cut off the subtree of ``leaving``, make ``node`` its top, and hang that from ``parent``."""
    parents, sizes, run, places = problem.parents, problem.sizes, problem.run, problem.places
    size, at = _signed(sizes[leaving]), np.uint32(leaving)
    for place in range(size):
        run[place], places[at] = at, place
        problem.potentials[at] += shift
        at = problem.following[at]
    _link(problem, problem.preceding[leaving], at)
    last, after, inner_start, inner_stop = np.uint32(parent), problem.following[parent], -1, -1
    while parent != leaving:
        start = _signed(places[node])
        stop = start + sizes[node]
        if inner_start < 0:
            inner_start = inner_stop = stop
        _link(problem, last, node)
        last = run[inner_start - 1]
        if inner_stop < stop:
            _link(problem, last, run[inner_stop])
            last = run[stop - 1]
        above, old_flow, old_edge = _signed(parents[node]), problem.flows[node], problem.edges[node]
        parents[node], sizes[node] = parent, size - (inner_stop - inner_start)
        problem.flows[node], problem.edges[node] = flow, edge
        parent, node, flow, edge, inner_start, inner_stop = node, above, -old_flow, old_edge, start, stop
    _link(problem, last, after)


@_jit_without_counts
def _pivot(problem: _Problem, entering: int) -> None:
    """Push flow along the edge, up from its far end, and down to its near one. The first to block leaves."""
    parents, sizes, flows, unit_rows = problem.parents, problem.sizes, problem.flows, problem.unit_rows
    (i, j), top = _ends(problem, entering), len(flows)
    was_full = i < unit_rows and problem.full[entering]
    near, far = (j, i) if was_full else (i, j)
    down, up, down_room, up_room, down_blocker, up_blocker = near, far, _UNLIMITED, _UNLIMITED, -1, -1
    while down != up:
        is_down = sizes[down] < sizes[up]
        node = down if is_down else up
        parent, flow = _signed(parents[node]), flows[node]
        is_unit = min(node, parent) < unit_rows and parent != top
        if is_down:
            room, down = flow if flow > 0 else 1 + flow if is_unit else _UNLIMITED, parent
            if room <= down_room:
                down_room, down_blocker = room, node
        else:
            room, up = -flow if flow <= 0 else 1 - flow if is_unit else _UNLIMITED, parent
            if room < up_room:
                up_room, up_blocker = room, node
    own_room, join = 1 if i < unit_rows else _UNLIMITED, down
    amount = min(down_room, own_room, up_room)
    for node, change in ((near, -amount), (far, amount)):
        while node != join:
            flows[node] += change
            node = _signed(parents[node])
    if amount == own_room < down_room:
        problem.full[entering] = not was_full
        return

    leaving, moved, anchor = (down_blocker, near, far) if amount == down_room else (up_blocker, far, near)
    if unit_rows:
        problem.full[entering] = False
        if parents[leaving] != top:
            problem.full[problem.edges[leaving]] = flows[leaving] != 0
    size = _signed(sizes[leaving])
    for node, change in ((_signed(parents[leaving]), -size), (anchor, size)):
        while node != join:
            sizes[node] += change
            node = _signed(parents[node])
    flow, sign = 1 - amount if was_full else amount, 1 if moved == i else -1
    slack = problem.costs[entering] + problem.potentials[j] - problem.potentials[i]
    _rehang(problem, leaving, moved, anchor, sign * flow, entering, sign * slack)


@_jit_without_counts
def _raise_excess(problem: _Problem, reach: float) -> float:
    """Raise the trees with an excess until flow can leave them. Returns by how much, or 0 if it never can."""
    in_excess, potentials, flows, top = problem.places, problem.potentials, problem.flows, len(problem.flows)
    is_short, node, least = False, problem.following[top], math.inf
    while node != top:
        is_root = problem.parents[node] == top
        in_excess[node] = flows[node] > 0 if is_root else in_excess[problem.parents[node]]
        is_short |= (
            is_root and node >= problem.n and -flows[node] > problem.demands[node - problem.n] >> DUST_BITS
        )
        node = problem.following[node]
    for edge in range(len(problem.costs) * is_short):
        (i, j), is_full = _ends(problem, np.uint32(edge)), len(problem.full) and problem.full[edge]
        if in_excess[i] != in_excess[j] and in_excess[j] == is_full:
            slack = problem.costs[edge] + potentials[j] - potentials[i]
            rounding = _negligible(problem, potentials[i], potentials[j])
            least = min(least, (-slack if is_full else slack) + rounding)
            if 4 * least < reach:
                break
    if least == math.inf:
        return 0.0
    reach = max(reach, 4 * least, _LEAST_REACH)
    for node in range(top):
        potentials[node] += reach * in_excess[node]
    return reach


@_jit_without_counts
def _solve(problem: _Problem, reach: float, budget: int) -> bool:
    by_rows = not len(problem.rows) and not problem.unit_rows
    block, place, pivots = int(math.sqrt(len(problem.costs))) + 1, 0, 0
    for _ in range(_MOST_POLISHES):
        _descend(problem)
        before, rise = pivots, _raise_excess(problem, reach)
        while True:
            edge, place = (
                _price_rows(problem, place, 4 * block) if by_rows else _price_edges(problem, place, block)
            )
            if edge < 0:
                rise = _raise_excess(problem, _GROWTH * rise)
                if rise == 0:
                    break
                continue
            if pivots == budget:
                return False
            _pivot(problem, edge)
            pivots += 1
        if pivots == before:
            break
    return True


@jit
def solve_each(
    n: int, m: int, unit_rows: int, least_gain: float, costs: Array, rows: Array, columns: Array,
    demands: Array, parents: Array, edges: Array, flows: Array, potentials: Array, full: Array,
    reaches: Array, budget: int, optimal: Array,
) -> None:  # fmt: skip
    """Solve a batch in place. Its ``optimal`` tells whether the budget was enough."""
    tree, top = np.empty((6, n + m + 1), np.uint32), n + m
    for at in range(len(costs)):
        problem = _Problem(
            n, m, unit_rows, least_gain, costs[at], rows, columns, demands[at], full[at], edges[at],
            flows[at], potentials[at], tree[0], tree[1], tree[2], tree[3], tree[4], tree[5],
        )  # fmt: skip
        for node in range(top):
            problem.parents[node] = top if parents[at, node] < 0 else parents[at, node]
        _plant(problem)
        optimal[at] = _solve(problem, reaches[at], budget)
        for node in range(top):
            parents[at, node] = -1 if problem.parents[node] == top else problem.parents[node]
