// The warm start: an ε-scaled auction in which all unmatched rows bid at once.
// A level ends with a few rows left over, because the last ones would take most of the rounds.
// ε is a power of two and prices are its multiples, so that equal columns tie exactly.
#include "assignment/kernels/market.cuh"

constexpr int MAX_ROUNDS = 400;    // of one level
constexpr int MAX_REFRESHES = 32;  // of one level
constexpr int MAX_STEPS = 255;     // of ε in one bid: a sentinel cost must not become a price
constexpr int MAX_CLIMBS = 8;
constexpr double SCALING = 8;

DEVICE int exponent_of(double x) { return __double2hiint(x) >> 20; }

// The median over rows of the step from the best offer to the next worse one, as a power of two.
// It is +inf if most lists hold nothing but ties.
DEVICE double typical_gap(Market& market) {
  for (int i : market.team.share(market.n)) {
    const double best = market.best_listed(i);
    double gap = INF;
#pragma unroll 4
    for (int slot = 0; slot < LIST; ++slot) {
      const double excess = market.offer(i, slot) - best;
      if (excess > 0) gap = fmin(gap, excess);
    }
    market.target[i] = exponent_of(gap);
  }
  int median = 0;
  for (int bit = 1024; bit > 0; bit /= 2)
    if (2 * market.count(market.n, [&](int i) { return market.target[i] < median + bit; }) <= market.n) median += bit;
  return __hiloint2double(median << 20, 0);
}

// Starts the auction if exact phases would be slow, and says whether it did. They are quick when
// spare columns or ties are plentiful, so those cases must first be seen to stall.
DEVICE bool try_auction(Market& market, bool integer_costs) {
  Progress& now = market.now;
  const bool square = market.m - market.n < market.n / 64 + 1, stalled = now.gain < now.unmatched / 16;
  if (now.auctioned || now.gain == 0 || now.unmatched <= max(8, market.n / 64) || !(square || stalled)) return false;
  double epsilon = 4 * typical_gap(market);
  if (epsilon == INF && stalled) epsilon = __hiloint2double(exponent_of(now.last_rise) << 20, 0);
  if (!(epsilon > 0x1p-900 && epsilon < 0x1p900)) return false;
  now.epsilon = now.first_epsilon = integer_costs ? fmax(epsilon, 1.0) : epsilon;
  now.auctioned = now.warm = true;
  now.climbs_left = MAX_CLIMBS;
  now.stage = OPEN_LEVEL;
  return true;
}

DEVICE void open_level(Market& market) {
  Progress& now = market.now;
  for (int j : market.team.share(market.m)) market.price[j] = ceil(market.price[j] / now.epsilon) * now.epsilon;
  market.team.sync();
  market.release_overpaying(now.epsilon);
  now.rounds = now.refreshes = 0;
  now.stage = BID;
}

// Each unmatched row claims its best column. Counts the bidders, and the rows that need a new list.
DEVICE Team::Counts place_bids(Market& market) {
  const double epsilon = market.now.epsilon;
  int bidding = 0, stale = 0;
  for (int i : market.team.share(market.n)) {
    market.target[i] = -1;
    if (market.column[i] >= 0) continue;
    double offers[LIST];
#pragma unroll
    for (int slot = 0; slot < LIST; ++slot) offers[slot] = market.offer(i, slot);
    const double bound = market.bound[i];
    double best = INF, second = bound;
    int choice = 0;
#pragma unroll
    for (int slot = 0; slot < LIST; ++slot) {
      second = fmin(second, fmax(best, offers[slot]));
      if (offers[slot] < best) best = offers[slot], choice = slot;
    }
    if (!(best - bound <= epsilon)) {
      ++stale;
      continue;
    }
    if (second <= best) {  // Among ties, a vacant column evicts nobody.
#pragma unroll
      for (int slot = LIST - 1; slot >= 0; --slot)
        if (offers[slot] == best && market.owner[market.listed[slot * market.n + i]] < 0) choice = slot;
    }
    const int j = market.listed[choice * market.n + i];
    const int steps = int(fmin(fmax((second - best) / epsilon, 0.0), double(MAX_STEPS)));
    market.stake(j, i, max(steps, int(market.owner[j] >= 0)));
    market.target[i] = j;
    market.next_cost[i] = market.listed_cost[choice * market.n + i];
    ++bidding;
  }
  return market.team.count_both(bidding, stale);
}

DEVICE void settle_bids(Market& market) {
  for (int i : market.team.share(market.n)) {
    const int j = market.target[i];
    if (j < 0 || !market.won(j, i)) continue;
    if (market.owner[j] >= 0) market.column[market.owner[j]] = -1;
    market.match(i, j, market.next_cost[i]);
    market.price[j] += market.steps_claimed(j) * market.now.epsilon;
  }
  market.team.sync();
}

// The m - n columns that stay unmatched must be the cheapest. Where too many dearer ones are vacant,
// this bids for the spare columns as one: the floor rises, and evicts the rows below it.
DEVICE bool raise_floor(Market& market, int tolerated) {
  Progress& now = market.now;
  if (market.m == market.n || market.count_overpriced() <= tolerated) return false;
  double step = now.epsilon;
  while (market.count(market.m, [&](int j) { return market.price[j] < now.floor + 2 * step; }) <= market.m - market.n)
    step *= 2;
  for (int j : market.team.share(market.m)) {
    if (market.price[j] >= now.floor + step) continue;
    market.price[j] = now.floor + step;
    if (market.owner[j] >= 0) market.release(market.owner[j]);
  }
  market.team.sync();
  return true;
}

// The first ε was too small for how far prices must move.
DEVICE void climb(Market& market) {
  market.now.epsilon *= SCALING;
  --market.now.climbs_left;
  market.now.stage = OPEN_LEVEL;
}

// Goes on to a smaller ε while the exact phases would have to undo many pairs.
DEVICE void close_level(Market& market, bool integer_costs) {
  Progress& now = market.now;
  now.climbs_left = 0;
  const int loose = market.count(market.n, [&](int i) {
    return market.column[i] >= 0 && market.outlay(i) - market.best_listed(i) > now.allowance;
  });
  if (loose > market.n / 6 && now.epsilon > (integer_costs ? 1 : now.first_epsilon * 0x1p-40)) {
    double magnitude = 0;
    for (int i : market.team.share(market.n)) magnitude += market.column[i] >= 0 ? fabs(market.paid[i]) : 0;
    const double negligible = fmin(market.team.sum(magnitude) / market.n * 0x1p-36, now.first_epsilon * 0x1p-20);
    if (integer_costs || now.epsilon > negligible) {
      now.epsilon = integer_costs ? fmax(now.epsilon / SCALING, 1.0) : now.epsilon / SCALING;
      now.stage = OPEN_LEVEL;
      return;
    }
    // Copies of one row never all get exactly their best offer, and would need a phase each.
    now.allowance = fmax(now.allowance, now.epsilon);
  }
  market.request_lists(0, [&](int i) {
    return market.column[i] < 0 || market.outlay(i) - market.bound[i] > now.allowance;
  });
  now.stage = TIGHTEN;
}

// Runs rounds until the level ends or new lists are due. Returns whether rows were queued.
DEVICE bool bid(Market& market, bool integer_costs) {
  Progress& now = market.now;
  const int leftover = max(2, market.n / (market.m == market.n ? 100 : 400));
  while (now.rounds < MAX_ROUNDS && now.refreshes < MAX_REFRESHES) {
    ++now.tick;
    ++now.rounds;
    const Team::Counts rows = place_bids(market);
    settle_bids(market);
    now.unmatched = rows.first + rows.second;
    if (now.unmatched <= leftover) {
      if (!raise_floor(market, now.unmatched + leftover)) break;
    } else if (rows.second > rows.first) {
      if (now.climbs_left > 0 && now.refreshes >= 3 && now.unmatched > market.n / 8) {
        climb(market);
        return false;
      }
      ++now.refreshes;
      market.request_lists(now.epsilon, [&](int i) { return market.best_listed(i) > market.bound[i]; });
      return true;
    }
  }
  if (now.climbs_left > 0 && now.unmatched > max(8, market.n / 64)) climb(market);
  else close_level(market, integer_costs);
  return now.stage == TIGHTEN;
}
