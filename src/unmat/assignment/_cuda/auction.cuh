// The warm start: an ε-scaled auction in which all unmatched rows bid at once.
// A level ends with a few rows left over, because the last ones would take most of the rounds.
// ε is a power of two and prices are its multiples, so that equal columns tie exactly.
#include "assignment/_cuda/market.cuh"

constexpr int MAX_ROUNDS = 400;    // of one level
constexpr int MAX_REFRESHES = 32;  // of one level
constexpr int MAX_STEPS = 255;     // of ε in one bid: a sentinel cost must not become a price
constexpr int MAX_CLIMBS = 8;
constexpr double SCALING = 8;

DEVICE int exponent_of(double x) { return __double2hiint(x) >> 20; }

// How many unmatched rows end a level. With spare columns, each can cost a whole phase later on.
DEVICE int leftover_rows(const Market& market) {
  return market.m == market.n ? max(market.n / 100, 4 + min(market.n / 64, 12)) : max(market.n / 400, 4);
}

// The median over rows of the step from the best offer to the next worse one, as a power of two.
// It is +inf if most lists hold nothing but ties.
DEVICE double typical_gap(Market& market) {
  for (int i : market.team.share(market.n)) {
    const Offers offers = market.offers(i);
    const double best = first_least<LIST>(offers.value).value;
    double gap = INF;
#pragma unroll
    for (int slot = 0; slot < LIST; ++slot)
      if (offers.value[slot] > best) gap = lesser(gap, offers.value[slot] - best);
    state().target[i] = exponent_of(gap);
  }
  int median = 0;
  for (int bit = 1024; bit > 0; bit /= 2)
    if (2 * market.count(market.n, [&](int i) { return state().target[i] < median + bit; }) <= market.n) median += bit;
  return __hiloint2double(median << 20, 0);
}

// Starts the auction if exact phases would be slow, and says whether it did. They are quick when
// spare columns or ties are plentiful, so those cases must first be seen to stall.
DEVICE bool try_auction(Market& market, bool integer_costs) {
  Progress& now = market.now;
  const bool square = market.m - market.n < market.n / 64 + 1, stalled = now.gain < now.unmatched / 16;
  const bool few_left = now.unmatched <= 2 * leftover_rows(market);
  if (now.auctioned || now.gain == 0 || few_left || !(square || stalled)) return false;
  double epsilon = 4 * typical_gap(market);
  if (epsilon == INF && stalled) epsilon = __hiloint2double(exponent_of(now.last_rise) << 20, 0);
  if (!(epsilon > 0x1p-900 && epsilon < 0x1p900)) return false;
  now.epsilon = now.first_epsilon = integer_costs ? greater(epsilon, 1.0) : epsilon;
  now.auctioned = now.warm = true;
  now.climbs_left = MAX_CLIMBS;
  now.stage = OPEN_LEVEL;
  return true;
}

DEVICE void open_level(Market& market) {
  Progress& now = market.now;
  for (int j : market.team.share(market.m))
    state().price[j] = ceil(state().price[j] * inverse_of_power(now.epsilon)) * now.epsilon;
  market.team.sync();
  market.release_overpaying(now.epsilon);
  now.rounds = now.refreshes = 0;
  now.stage = BID;
}

// Each unmatched row claims its best column. Counts the bidders, and the rows that need a new list.
DEVICE Team::Counts place_bids(Market& market) {
  const double epsilon = market.now.epsilon, steps_per_unit = inverse_of_power(epsilon);
  int bidding = 0, stale = 0;
  for (int i : market.team.share(market.n)) {
    state().target[i] = -1;
    if (state().column[i] >= 0) continue;
    const Offers offers = market.offers(i);
    const double bound = state().bound[i];
    Choice best = first_least<LIST>(offers.value);
    if (!(best.value - bound <= epsilon)) {
      ++stale;
      continue;
    }
    double others[LIST];
#pragma unroll
    for (int slot = 0; slot < LIST; ++slot) others[slot] = slot == best.slot ? bound : offers.value[slot];
    const double margin = first_least<LIST>(others).value - best.value;
    if (margin <= 0) {  // Among ties, a vacant column evicts nobody.
#pragma unroll
      for (int slot = LIST - 1; slot >= 0; --slot)
        if ((offers.value[slot] == best.value) & (state().owner[offers.column[slot]] < 0)) best.slot = slot;
    }
    const int j = market.listed(i, best.slot);
    const int steps = int(lesser(MAX_STEPS, greater(0, margin * steps_per_unit)));
    market.stake(j, i, max(steps, int(state().owner[j] >= 0)));
    state().target[i] = j;
    state().next_cost[i] = market.listed_cost(i, best.slot);
    ++bidding;
  }
  return market.team.count_both(bidding, stale);
}

DEVICE void settle_bids(Market& market) {
  for (int i : market.team.share(market.n)) {
    const int j = state().target[i];
    if (j < 0 || !market.won(j, i)) continue;
    if (state().owner[j] >= 0) state().column[state().owner[j]] = -1;
    market.match(i, j, state().next_cost[i]);
    state().price[j] += market.steps_claimed(j) * market.now.epsilon;
  }
  market.team.sync();
}

// The m - n columns that stay unmatched must be the cheapest. Where too many dearer ones are vacant,
// this bids for the spare columns as one: the floor rises, and evicts the rows below it.
DEVICE bool raise_floor(Market& market, int tolerated) {
  Progress& now = market.now;
  if (market.m == market.n || market.count_overpriced() <= tolerated) return false;
  double step = now.epsilon;
  while (market.count(market.m, [&](int j) { return state().price[j] < now.floor + 2 * step; }) <= market.m - market.n)
    step *= 2;
  for (int j : market.team.share(market.m)) {
    if (state().price[j] >= now.floor + step) continue;
    state().price[j] = now.floor + step;
    if (state().owner[j] >= 0) market.release(state().owner[j]);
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
    return state().column[i] >= 0 && market.outlay(i) - market.best_listed(i) > now.allowance;
  });
  if (loose > market.n / 6 && now.epsilon > (integer_costs ? 1 : now.first_epsilon * 0x1p-40)) {
    double magnitude = 0;
    for (int i : market.team.share(market.n)) magnitude += state().column[i] >= 0 ? fabs(state().paid[i]) : 0;
    const double negligible = lesser(market.team.sum(magnitude) / market.n * 0x1p-36, now.first_epsilon * 0x1p-20);
    if (integer_costs || now.epsilon > negligible) {
      now.epsilon = integer_costs ? greater(now.epsilon / SCALING, 1.0) : now.epsilon / SCALING;
      now.stage = OPEN_LEVEL;
      return;
    }
    // Copies of one row never all get exactly their best offer, and would need a phase each.
    now.allowance = greater(now.allowance, now.epsilon);
  }
  market.request_lists(0, [&](int i) {
    return state().column[i] < 0 || market.outlay(i) - state().bound[i] > now.allowance;
  });
  now.stage = TIGHTEN;
}

// Runs rounds until the level ends or new lists are due. Returns whether rows were queued.
DEVICE bool bid(Market& market, bool integer_costs) {
  Progress& now = market.now;
  const int leftover = leftover_rows(market);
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
      market.request_lists(now.epsilon, [&](int i) { return market.best_listed(i) > state().bound[i]; });
      return true;
    }
  }
  if (now.climbs_left > 0 && now.unmatched > max(2 * leftover, market.n / 64)) climb(market);
  else close_level(market, integer_costs);
  return now.stage == TIGHTEN;
}
