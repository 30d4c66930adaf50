// The exact phases. Each grows shortest-path trees from all vacant columns at once, by sweeps of
// Bellman-Ford over the lists; raises every price by its distance, which makes the trees tight;
// and then moves one unmatched row along a path in each tree.
#include "assignment/kernels/market.cuh"

DEVICE void open_phase(Market& market) {
  Progress& now = market.now;
  for (int j : market.team.share(market.m)) {
    const bool root = market.owner[j] < 0 && (!now.draining || market.price[j] > now.floor);
    market.label[0][j] = market.label[1][j] = root ? 0 : INF;
  }
  for (int i : market.team.share(market.n)) {
    market.level[i] = market.column[i] >= 0 ? market.outlay(i) : market.best_possible(i);
    market.reach[i] = INF;
  }
  market.team.sync();
  market.clear_queue();
  now.rise = INF;
  now.checked = false;
  now.stage = RELAX;
}

// Labels are read from one array and written to the other, so no thread's timing matters.
// Slacks are clamped at 0 and a label must strictly fall, so `next` never forms a cycle.
DEVICE bool sweep(Market& market, const double* labels, double* new_labels) {
  int improved = 0;
  for (int i : market.team.share(market.n)) {
    double reach = market.reach[i], best = fmin(reach, market.now.rise);
    const int own = market.column[i];
    if (best > 0) {
      double slack[LIST];
      int listed[LIST], choice = -1;
#pragma unroll
      for (int slot = 0; slot < LIST; ++slot) {
        slack[slot] = market.listed_slack[slot * market.n + i];
        listed[slot] = market.listed[slot * market.n + i];
      }
#pragma unroll
      for (int slot = 0; slot < LIST; ++slot)
        if (slack[slot] < best) slack[slot] += labels[listed[slot]];
#pragma unroll
      for (int slot = 0; slot < LIST; ++slot)
        if (slack[slot] < best) best = slack[slot], choice = slot;
      if (choice >= 0) {
        market.reach[i] = reach = best;
        market.next[i] = market.listed[choice * market.n + i];
        market.next_cost[i] = market.listed_cost[choice * market.n + i];
        improved = 1;
      }
    }
    if (own >= 0) new_labels[own] = reach;
  }
  return market.team.count(improved) > 0;
}

// Sweeps until no label falls, which leaves both arrays equal. Returns whether any did.
DEVICE bool settle_labels(Market& market) {
  for (int i : market.team.share(market.n)) {
    const double level = market.level[i];
    double offers[LIST];
#pragma unroll
    for (int slot = 0; slot < LIST; ++slot) offers[slot] = market.offer(i, slot);
#pragma unroll
    for (int slot = 0; slot < LIST; ++slot) market.listed_slack[slot * market.n + i] = fmax(offers[slot] - level, 0.0);
  }
  bool changed = false;
  double *labels = market.label[0], *new_labels = market.label[1];
  while (sweep(market, labels, new_labels)) {
    changed = true;
    double* const filled = new_labels;
    new_labels = labels;
    labels = filled;
  }
  return changed;
}

// While draining, the floor rises to the least price that a tree can give up.
DEVICE double drained_floor(Market& market) {
  double least = INF;
  for (int j : market.team.share(market.m)) least = fmin(least, market.price[j] + market.label[0][j]);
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
      const double reach = market.reach[i];
      if (market.column[i] < 0 && reach <= now.rise && reach < INF) farthest = fmax(farthest, reach);
    }
    farthest = market.team.greatest(farthest);
    if (farthest >= 0) now.rise = farthest;
  }
  for (int j : market.team.share(market.m)) {
    const double label = market.label[0][j], price = market.price[j];
    const bool spare = now.draining && price == now.floor && label == INF;
    market.quote[j] = spare ? floor : fmax(price + fmin(label, now.rise), floor);
  }
}

// Paths to different roots share nothing, so the rows that win a root all move at once.
DEVICE void augment(Market& market) {
  Progress& now = market.now;
  const double floor = now.draining ? drained_floor(market) : 0;
  ++now.tick;
  for (int i : market.team.share(market.n)) {
    const int own = market.column[i];
    const bool moves = now.draining ? market.price[own] + market.reach[i] <= floor
                                    : own < 0 && market.reach[i] <= now.rise;
    int root = -1;
    if (moves) {
      for (int row = i; row >= 0; row = market.owner[root]) root = market.next[row];
      market.stake(root, i, 0);
    }
    market.target[i] = root;
  }
  market.team.sync();
  for (int j : market.team.share(market.m)) market.price[j] = market.quote[j];
  now.gain = market.count(market.n, [&](int i) {
    if (market.target[i] < 0 || !market.won(market.target[i], i)) return false;
    if (now.draining) market.release(i);
    for (int row = i; row >= 0;) {
      const int j = market.next[row], displaced = market.owner[j];
      market.match(row, j, market.next_cost[row]);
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
      if (market.column[i] < 0 && market.reach[i] > now.rise) return false;
      const double rise = fmin(market.reach[i], now.rise);
      return rise > 0 && market.level[i] + rise - now.allowance > market.bound[i];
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
