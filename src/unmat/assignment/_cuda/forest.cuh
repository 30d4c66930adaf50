// The exact phases. Each grows shortest-path trees from all vacant columns at once, by sweeps of
// Bellman-Ford over the lists; raises every price by its distance, which makes the trees tight;
// and then moves one unmatched row along a path in each tree.
#include "assignment/_cuda/market.cuh"

DEVICE void open_phase(Market& market) {
  Progress& now = market.now;
  for (int j : market.team.share(market.m)) {
    const bool root = state().owner[j] < 0 && (!now.draining || state().price[j] > now.floor);
    state().label[0][j] = state().label[1][j] = root ? 0 : INF;
  }
  for (int i : market.team.share(market.n)) {
    state().level[i] = state().column[i] >= 0 ? market.outlay(i) : market.best_possible(i);
    state().reach[i] = INF;
  }
  market.team.sync();
  market.clear_queue();
  now.rise = INF;
  now.checked = false;
  now.stage = RELAX;
}

// A row as the sweeps see it. Slacks are clamped at 0 and a label must strictly fall, so the
// chosen entries never form a cycle.
struct Tracker {
  int column[LIST];
  double slack[LIST];
  int own;
  Choice reach;  // its slot is -1 until the label falls

  DEVICE Tracker(const Market& market, int i) : own(state().column[i]), reach{state().reach[i], -1} {
    const Offers offers = market.offers(i);
    const double level = state().level[i];
#pragma unroll
    for (int slot = 0; slot < LIST; ++slot) {
      column[slot] = offers.column[slot];
      slack[slot] = greater(0, offers.value[slot] - level);
    }
  }
};

// Lowers `reach` through COUNT entries from `first_slot` on, if that brings it under `rise`.
template <int COUNT>
DEVICE bool lower(Choice& reach, double rise, const int* column, const double* slack, int first_slot,
                  const double* labels) {
  const double to_beat = lesser(reach.value, rise);
  double through[COUNT];
#pragma unroll
  for (int k = 0; k < COUNT; ++k) through[k] = slack[k] < to_beat ? labels[column[k]] : 0;
#pragma unroll
  for (int k = 0; k < COUNT; ++k) through[k] += slack[k];
  const Choice best = first_least<COUNT>(through);
  if (best.value < to_beat) reach = {best.value, first_slot + best.slot};
  return best.value < to_beat;
}

// One sweep of a row whose state is in memory.
DEVICE bool sweep_stored(const Market& market, int i, const double* labels, double* new_labels) {
  Choice reach{state().reach[i], -1};
#pragma unroll 2
  for (int quarter = 0; quarter < QUARTERS; ++quarter) {
    const Quarter<int> columns = state().listed[quarter * market.n + i];
    const Quarter<double> slacks = state().listed_slack[quarter * market.n + i];
    lower<4>(reach, market.now.rise, columns.at, slacks.at, 4 * quarter, labels);
  }
  if (state().column[i] >= 0) new_labels[state().column[i]] = reach.value;
  if (reach.slot >= 0) state().reach[i] = reach.value, state().target[i] = reach.slot;
  return reach.slot >= 0;
}

// Sweeps until no label falls, and returns whether any did. Labels are read from one array and
// written to the other, so no thread's timing matters; the last sweep leaves the two equal.
// A thread keeps its first row in registers, and on most problems has no other.
DEVICE bool settle_labels(Market& market) {
  Team& team = market.team;
  const int n = market.n;
  const bool has_row = team.rank() < n;
  const Share later_rows{team.rank() + team.size(), team.size(), n};
  for (int i : later_rows) {
    const Tracker row(market, i);
#pragma unroll
    for (int slot = 0; slot < LIST; ++slot) state().listed_slack[slot / 4 * n + i].at[slot % 4] = row.slack[slot];
    state().target[i] = -1;
  }
  Tracker first(market, has_row ? team.rank() : 0);
  int sweeps = 0;
  for (int improved = 1; improved > 0; ++sweeps) {
    const double* labels = state().label[sweeps & 1];
    double* new_labels = state().label[~sweeps & 1];
    improved = 0;
    if (has_row) {
      improved = lower<LIST>(first.reach, market.now.rise, first.column, first.slack, 0, labels);
      if (first.own >= 0) new_labels[first.own] = first.reach.value;
    }
    for (int i : later_rows) improved |= sweep_stored(market, i, labels, new_labels);
    improved = team.any(improved);
  }
  if (has_row) state().reach[team.rank()] = first.reach.value, state().target[team.rank()] = first.reach.slot;
  for (int i : team.share(n)) {
    if (state().target[i] < 0) continue;
    state().next[i] = market.listed(i, state().target[i]);
    state().next_cost[i] = market.listed_cost(i, state().target[i]);
  }
  team.sync();
  return sweeps > 1;
}

// While draining, the floor rises to the least price that a tree can give up.
DEVICE double drained_floor(Market& market) {
  double least = INF;
  for (int j : market.team.share(market.m)) least = lesser(least, state().price[j] + state().label[0][j]);
  return market.team.least(least);
}

// Prices rise no further than the paths need, so that a sentinel cost which no path takes stays
// out of them. Writes the prices that the phase would end with to `quote`.
DEVICE void quote_prices(Market& market) {
  Progress& now = market.now;
  double floor = 0;
  if (now.draining) {
    floor = drained_floor(market);
    now.rise = floor - now.floor;
  } else {
    double farthest = -1;
    for (int i : market.team.share(market.n)) {
      const double reach = state().reach[i];
      if (state().column[i] < 0 && reach <= now.rise && reach < INF) farthest = greater(farthest, reach);
    }
    farthest = market.team.greatest(farthest);
    if (farthest >= 0) now.rise = farthest;
  }
  for (int j : market.team.share(market.m)) {
    const double label = state().label[0][j], price = state().price[j];
    const bool spare = now.draining && price == now.floor && label == INF;
    state().quote[j] = spare ? floor : greater(price + lesser(label, now.rise), floor);
  }
}

// Paths to different roots share nothing, so the rows that win a root all move at once.
DEVICE void augment(Market& market) {
  Progress& now = market.now;
  const double floor = now.draining ? drained_floor(market) : 0;
  ++now.tick;
  for (int i : market.team.share(market.n)) {
    const int own = state().column[i];
    const bool moves = now.draining ? state().price[own] + state().reach[i] <= floor
                                    : own < 0 && state().reach[i] <= now.rise;
    int root = -1;
    if (moves) {
      for (int row = i; row >= 0; row = state().owner[root]) root = state().next[row];
      market.stake(root, i, 0);
    }
    state().target[i] = root;
  }
  market.team.sync();
  for (int j : market.team.share(market.m)) state().price[j] = state().quote[j];
  now.gain = market.count(market.n, [&](int i) {
    if (state().target[i] < 0 || !market.won(state().target[i], i)) return false;
    if (now.draining) market.release(i);
    for (int row = i; row >= 0;) {
      const int j = state().next[row], displaced = state().owner[j];
      market.match(row, j, state().next_cost[row]);
      row = displaced;
    }
    return true;
  });
  if (now.rise > 0) now.last_rise = now.rise;
  now.stage = OPEN_PHASE;
}

// Takes the phase as far as the lists allow. Returns whether rows were queued.
//
// A row whose label would carry it past its bound is listed again at the quoted prices. If that
// lowers any label, the quotes fall and the new bounds no longer hold, so rows stay queued until
// a listing changes nothing. The labels are then shortest distances over all the costs.
DEVICE bool relax(Market& market) {
  Progress& now = market.now;
  if (settle_labels(market) || !now.checked) {
    quote_prices(market);
    market.enqueue([&](int i) {
      if (state().column[i] < 0 && state().reach[i] > now.rise) return false;
      const double rise = lesser(state().reach[i], now.rise);
      return rise > 0 && state().level[i] + rise - now.allowance > state().bound[i];
    });
    now.width = 0;
    now.checked = true;
    if (now.queued > 0) return true;
  }
  if (now.rise < INF) {
    augment(market);
  } else {
    now.status = INFEASIBLE;
    now.stage = DONE;
  }
  return false;
}
