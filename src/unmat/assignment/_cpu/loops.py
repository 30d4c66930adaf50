"""The inner loops of the CPU's candidate-list solver. ``lists.py`` names the arrays."""

import numpy as np

from ..._core._cpu.distances import Array
from ..._runtime import cdiv
from ..._runtime.cpu import jit
from .offers import checked_cost, lesser

MAX_STEPS = 255.0  # of ε in one bid: a sentinel cost must not become a price


_LANES = 64
_NONE = 0x7FFF_FFFF


# Each of the next loops vectorises only in a function of its own.


@jit
def _fill_offers(
    stored: Array, factor: float, limit: float, magnitude: float, quotes: Array, offers: Array
) -> float:
    least = np.inf
    for j in range(len(offers)):
        offer = lesser(checked_cost(stored[j], factor, magnitude), limit) + quotes[j]
        offers[j], least = offer, lesser(offer, least)
    return least


@jit
def _fill_keys(offers: Array, least: float, width: float, i: int, position_bits: int, keys: Array) -> None:
    scramble = ((i + 1) * 0x9E3779B1 & 0xFFFFFFFF) * 0x2C1B3C6D >> 29 & position_bits | 1
    for j in range(len(offers)):
        excess = max(int(np.float64(offers[j] - least - width).view(np.int64)) >> 32, 0)
        keys[j] = excess & ~position_bits | (j - i) * scramble & position_bits


@jit
def _lower_lanes(lanes: Array, keys: Array) -> None:
    for line in range(len(keys)):
        for lane in range(len(lanes)):
            lanes[lane] = min(lanes[lane], keys[line, lane])


@jit
def _nth_least(keys: Array, rank: int) -> int:
    found = _NONE
    for key in keys:
        smaller = 0
        for other in range(len(keys)):
            smaller += keys[other] < key
        found = key if smaller == rank else found
    return found


@jit
def _take_up_to(keys: Array, threshold: int, best_keys: Array, picks: Array) -> None:
    best_keys[:] = _NONE
    for j in range(len(keys)):
        key = keys[j]
        if key <= threshold and key < best_keys[-1]:
            slot = len(best_keys) - 1
            while slot > 0 and best_keys[slot - 1] > key:
                best_keys[slot], picks[slot] = best_keys[slot - 1], picks[slot - 1]
                slot -= 1
            best_keys[slot], picks[slot] = key, j


@jit
def relist(
    rows: Array,
    tile: Array,
    places: Array,
    factor: float,
    limit: float,
    magnitude: float,
    quotes: Array,
    width: float,
    listed: Array,
    listed_cost: Array,
    bounds: Array,
) -> None:
    """List the best columns of ``rows``, whose costs are at ``places`` in ``tile``, and bound the rest.

    Offers within ``width`` of the best are ties. As in ``_cuda/shortlist.cuh``, an offer's key is the
    leading bits of its excess, then its position, scrambled so that equal rows get different lists.
    """
    size, m = listed.shape[1], len(quotes)
    position_bits = 1
    while position_bits < m - 1:
        position_bits = 2 * position_bits + 1
    offers, keys = np.empty(m), np.full((cdiv(m, _LANES), _LANES), _NONE, np.int32)
    flat_keys, lanes = keys.reshape(-1), np.empty(_LANES, np.int32)
    best_keys, picks = np.empty(size + 1, np.int32), np.zeros(size + 1, np.int64)
    for index in range(len(rows)):
        i, stored = rows[index], tile[places[index]]
        least = _fill_offers(stored, factor, limit, magnitude, quotes, offers)
        if not abs(least) < np.inf:
            listed_cost[i, :], bounds[i] = np.inf, least
            continue
        _fill_keys(offers, least, width, i, position_bits, flat_keys)
        # The least key of each lane gives a threshold that few keys pass, but enough do.
        lanes[:] = _NONE
        _lower_lanes(lanes, keys)
        _take_up_to(flat_keys, _nth_least(lanes, size), best_keys, picks)
        for slot in range(size):
            listed[i, slot] = picks[slot]
            listed_cost[i, slot] = min(stored[picks[slot]] * factor, limit) if slot < m else np.inf
        rest = np.int64((best_keys[size] & ~position_bits) << 32).view(np.float64) if m > size else np.inf
        bounds[i] = least + (width + rest) if rest > 0 else least


@jit
def best_listed(listed: Array, listed_cost: Array, prices: Array) -> Array:
    """Return each row's least listed cost plus price."""
    best = np.full(len(listed), np.inf)
    for i in range(len(listed)):
        for slot in range(listed.shape[1]):
            best[i] = min(best[i], listed_cost[i, slot] + prices[listed[i, slot]])
    return best


@jit
def bid(
    listed: Array,
    listed_cost: Array,
    bounds: Array,
    prices: Array,
    columns: Array,
    owners: Array,
    paid: Array,
    epsilon: float,
    leftover: int,
    max_rounds: int,
) -> tuple[int, int]:
    """Run auction rounds until few rows are unmatched or most need new lists. Count rounds and rows."""
    waiting = np.flatnonzero(columns < 0)
    count, rounds, stale = len(waiting), 0, 0
    while count > leftover and rounds < max_rounds and 2 * stale <= count:
        rounds += 1
        stale = kept = 0
        for place in range(count):
            i = waiting[place]
            best, second, choice = np.inf, bounds[i], 0
            for slot in range(listed.shape[1]):
                offer = listed_cost[i, slot] + prices[listed[i, slot]]
                second = min(second, max(best, offer))
                if offer < best or (
                    offer == best and owners[listed[i, slot]] < 0 <= owners[listed[i, choice]]
                ):
                    best, choice = offer, slot
            if best - bounds[i] <= epsilon:
                j = listed[i, choice]
                steps = np.floor(min((second - best) / epsilon, MAX_STEPS))
                prices[j] += epsilon * max(steps, 1.0 if owners[j] >= 0 else 0.0)
                columns[i], paid[i] = j, listed_cost[i, choice]
                i, owners[j] = owners[j], i
                if i < 0:
                    continue
                columns[i] = -1
            else:
                stale += 1
            waiting[kept] = i
            kept += 1
        count = kept
    return rounds, count


@jit
def settle_labels(
    listed: Array,
    listed_cost: Array,
    prices: Array,
    columns: Array,
    levels: Array,
    rise: float,
    labels: Array,
    reach: Array,
    following: Array,
    following_cost: Array,
) -> bool:
    """Lower the labels to shortest distances over the lists, up to ``rise``. Say whether any fell."""
    n, size = listed.shape
    m = len(prices)
    # The list entries, grouped by column, so that only the rows which list a changed column are visited.
    starts = np.zeros(m + 2, np.int64)
    for i in range(n):
        for slot in range(size):
            starts[listed[i, slot] + 2] += 1
    starts = np.cumsum(starts)
    entries, slacks = np.empty(n * size, np.int64), np.empty(n * size)
    changed = False
    for i in range(n):
        for slot in range(size):
            j = listed[i, slot]
            at = starts[j + 1]
            starts[j + 1] += 1
            entries[at], slacks[at] = i * size + slot, max(listed_cost[i, slot] + prices[j] - levels[i], 0.0)
            # This first sweep goes in list order, which sends tied rows to different columns.
            if labels[j] + slacks[at] < min(reach[i], rise):
                changed = True
                reach[i], following[i], following_cost[i] = labels[j] + slacks[at], j, listed_cost[i, slot]
        if columns[i] >= 0:
            labels[columns[i]] = reach[i]

    frontier, upcoming, pending = np.empty(m, np.int64), np.empty(m, np.int64), labels < rise
    count = 0
    for j in np.flatnonzero(pending):
        frontier[count] = j
        count += 1
    while count:
        added = 0
        for j in frontier[:count]:
            pending[j] = False
            for at in range(starts[j], starts[j + 1]):
                through = labels[j] + slacks[at]
                if through >= rise:
                    continue
                i, slot = divmod(entries[at], size)
                if through < reach[i]:
                    changed = True
                    reach[i], following[i], following_cost[i] = through, j, listed_cost[i, slot]
                    own = columns[i]
                    if own >= 0:
                        labels[own] = through
                        if not pending[own]:
                            pending[own], upcoming[added] = True, own
                            added += 1
        frontier, upcoming, count = upcoming, frontier, added
    return changed


@jit
def augment(
    movers: Array, columns: Array, owners: Array, paid: Array, following: Array, following_cost: Array
) -> int:
    """Move each row to the root of its tree, unless an earlier one has been through its path."""
    used = np.zeros(len(owners), np.bool_)
    moved = 0
    for i in movers:
        row, clear = i, columns[i] < 0 or not used[columns[i]]
        if columns[i] >= 0:
            used[columns[i]] = True
        while row >= 0 and clear:
            j = following[row]
            clear, used[j], row = not used[j], True, owners[j]
        if not clear:
            continue
        moved += 1
        if columns[i] >= 0:
            owners[columns[i]] = -1
        while i >= 0:
            j = columns[i] = following[i]
            paid[i] = following_cost[i]
            i, owners[j] = owners[j], i
    return moved
