// Balanced routing, as in _route_reference.py. One team of blocks takes a problem from start to end.
// `lanes` neighbouring threads share a token. All atomics are on integers, so the result repeats.
#include "_core/_cuda/groups.cuh"

struct RouteArgs {
  const float* scores;  // [B, tokens, experts]
  const u8* mask;  // [B, tokens], or null
  i64* chosen;  // [B, tokens, top_k]
  u64* workspace;  // `words` for each problem
  u64* mailboxes;
  i64 words;
  i64 tokens;
  i64 experts;
  i64 top_k;
  i64 team;
  i64 lanes;
  i64 max_lanes;  // that an expert deals its tokens into
  double capacity_factor;
};

constexpr int PRICE_ROUNDS = 48, BID_ROUNDS = 512, SAMPLE = 512;
constexpr float FIRST_STEP = 0.03f, STEP_GROWTH = 1.01f, FEW = 0.003f, HUGE_SCORE = 1e30f, MOST_PRICE = 0x1p16f;
constexpr u64 NOTHING = ~0ULL;

// A number and an index in one word, ordered by the number and then by the index.
DEVICE u64 keyed(float value, u32 index) {
  const int bits = __float_as_int(value + 0.0f);
  return u64(u32(bits) ^ (u32(bits >> 31) | 1u << 31)) << 32 | index;
}

DEVICE float value_of(u64 key) {
  const u32 word = key >> 32;
  return __uint_as_float(word ^ (u32(int(~word) >> 31) | 1u << 31));
}

// Moves a price by the log of a load, with a gain that grows until that changes sign.
struct Stepper {
  float gain, pull;

  DEVICE void follow(float load, float wanted) {
    const float now = fminf(fmaxf(logf((load + 0.5f) / (wanted + 0.5f)), -2), 2);
    gain *= now * pull > 0 ? 1.3f : now * pull < 0 ? 0.7f : 1;
    pull = now;
  }
};

struct Expert {
  u64 least_regret;  // of the tokens that it shed in this round
  int load, excess;  // The load changes during a round, and the excess does not.
  Stepper stepper;
  float kept_price;  // the last that lowered the bound; before that, the mean score
  int is_free;  // It had room at a price of 0.
};

// Of the tokens' best experts at the present prices
struct Choice {
  double bound;
  float unit;
};

struct Move { int slot, target; };

struct Router {
  const RouteArgs& args;
  Team team{int(args.team), args.mailboxes};
  const i64 problem = blockIdx.x / u32(args.team);
  const int tokens = args.tokens, count = args.experts, top_k = args.top_k, lanes = args.lanes;
  Expert* const experts = reinterpret_cast<Expert*>(args.workspace + problem * args.words);
  Move* const moves = reinterpret_cast<Move*>(experts + count);
  u64* const cheapest = reinterpret_cast<u64*>(moves + tokens);  // [experts, max_lanes]
  float* const prices = reinterpret_cast<float*>(cheapest + count * args.max_lanes);
  int* const block_loads = reinterpret_cast<int*>(shared_memory() + GROUP_BYTES);
  const int place = lane() % lanes;
  int capacity = 0, needed = 0;  // experts, to take all the tokens
  float few = 0;

  DEVICE bool live(int token) const { return token < tokens && (!args.mask || args.mask[problem * tokens + token]); }
  DEVICE i64* chosen(int token) const { return args.chosen + (problem * tokens + token) * top_k; }

  DEVICE float score(int token, int expert) const {
    return fminf(fmaxf(args.scores[(problem * tokens + token) * count + expert], -HUGE_SCORE), HUGE_SCORE);
  }

  // The lower the key, the more the token wants the expert.
  DEVICE u64 key(int token, int expert) const { return keyed(prices[expert] - score(token, expert), expert); }

  DEVICE u64 least_of_lanes(u64 x) const {
    if (lanes == 32) return Least::warp(x);
    for (int distance = 1; distance < lanes; distance *= 2) x = Least::pair(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
  }

  // Whole warps make each call, so some get a token past the last.
  template <class Visit>
  DEVICE void each_token(Visit visit) {
    const int per_warp = 32 / lanes;
    for (int first = team.warp() * per_warp; first < tokens; first += team.warps() * per_warp)
      visit(first + lane() / lanes);
  }

  // Gives each token its best experts, and counts the loads. Only with `measure` does it find the unit.
  DEVICE Choice choose(bool measure) {
    for (int expert : team.share(count)) experts[expert].load = 0;
    team.sync();
    for (int expert : team.block.share(count)) block_loads[expert] = 0;
    __syncthreads();
    double log_gaps = 0, bound = 0;
    for (int expert : team.share(count)) bound += double(capacity) * prices[expert];
    int gaps = 0;
    each_token([&](int token) {
      const int wanted = live(token) ? count : 0;
      u64 last = 0;
      for (int slot = 0; slot < top_k + measure; ++slot) {
        u64 best = NOTHING;
#pragma unroll 4
        for (int expert = place; expert < wanted; expert += lanes) {
          const u64 candidate = key(token, expert);
          if (candidate > last && candidate < best) best = candidate;
        }
        best = least_of_lanes(best);
        if (place == 0 && token < tokens && slot < top_k) {
          chosen(token)[slot] = int(best);
          if (wanted) atomicAdd(block_loads + int(best), 1), bound -= value_of(best);
        } else if (place == 0 && best != NOTHING) {
          const float gap = value_of(best) - value_of(last);
          if (gap > 0 && gap < HUGE_SCORE / 2) log_gaps += logf(gap), ++gaps;
        }
        last = best;
      }
    });
    __syncthreads();
    for (int expert : team.block.share(count))
      if (block_loads[expert]) atomicAdd(&experts[expert].load, block_loads[expert]);
    bound = team.sum(bound);
    gaps = measure ? team.count(gaps) : 0;
    return {bound, gaps ? float(exp(team.sum(log_gaps) / gaps)) : 1};
  }

  DEVICE void begin() {
    int present = 0;
    for (int token : team.share(tokens)) present += live(token);
    for (int expert : team.share(count)) experts[expert] = {NOTHING}, prices[expert] = 0;
    for (int at : team.share(count * args.max_lanes)) cheapest[at] = NOTHING;
    present = team.count(present);
    capacity = ceil(lesser(args.capacity_factor * present * top_k / count, present) * (1 - 0x1p-50));
    few = FEW * present * top_k;
    needed = capacity ? min((present * top_k - 1) / capacity + 1, count) : 0;
  }

  // What all tokens like about an expert becomes its price, above that of the last one that is needed.
  DEVICE void price_by_means(float unit) {
    const int stride = max(1, tokens / SAMPLE);
    for (int expert = team.warp(); expert < count; expert += team.warps()) {
      double sum = 0, sampled = 0;
#pragma unroll 4
      for (int token = lane() * stride; token < tokens; token += 32 * stride)
        if (live(token)) sum += score(token, expert), ++sampled;
      sum = Warp().sum(sum) / greater(Warp().sum(sampled), 1);
      if (lane() == 0) experts[expert].kept_price = sum;
    }
    team.sync();
    u64 last_needed = 0;
    for (u64 bit = 1ULL << 63; bit >> 32; bit /= 2) {
      u32 above = 0;
      for (int expert : team.block.share(count)) above += keyed(experts[expert].kept_price, 0) >= last_needed + bit;
      if (team.block.reduce<Tally>(above) >= needed) last_needed += bit;
    }
    const float most = fminf(MOST_PRICE * unit, HUGE_SCORE);
    for (int expert : team.share(count))
      prices[expert] = fminf(fmaxf(experts[expert].kept_price - value_of(last_needed), 0), most);
  }

  // Keeps the present prices, and returns whether they are good enough. The free experts move as one.
  DEVICE bool keep_prices(Stepper& of_free, float unit) {
    int over = 0, held = 0;
    bool has_free = false;
    double under = 0, unpaid = 0;
    for (int expert : team.share(count)) {
      Expert& own = experts[expert];
      own.kept_price = prices[expert], own.is_free = own.kept_price == 0 && own.load < capacity;
      const int excess = own.is_free ? 0 : own.load - capacity;
      own.stepper.follow(capacity + excess, capacity);
      over += max(excess, 0), under += max(-excess, 0), unpaid -= double(own.kept_price) * excess;
      if (own.is_free) has_free = true, held += own.load;
    }
    const Team::Counts totals = team.count_both(over, held);
    under = team.sum(under);
    if (totals.first + under <= 2 * few && team.sum(unpaid) <= 2 * few * top_k * unit) return true;
    of_free.follow(totals.second, team.any(has_free) ? greater(totals.second + totals.first - under, 0) : 0);
    return false;
  }

  // Steps from the kept prices, after multiplying the gains.
  DEVICE void step_prices(Stepper& of_free, float share, float unit) {
    const float fall = (of_free.gain *= share) * of_free.pull;
    double least = INF;
    for (int expert : team.share(count)) {
      Expert& own = experts[expert];
      const float price = own.kept_price + (own.stepper.gain *= share) * own.stepper.pull - fall;
      const float ceiling = fminf(MOST_PRICE * unit, HUGE_SCORE);
      least = lesser(least, prices[expert] = own.is_free ? 0 : fminf(fmaxf(price, 0), ceiling));
    }
    least = team.least(least);
    for (int expert : team.share(count)) prices[expert] -= least;
  }

  // Leaves the tokens with their choices at the best prices, and returns the unit. One call of `choose` serves
  // every stage, which keeps the kernel small.
  DEVICE float find_prices() {
    enum { UNPRICED = -2, EVENED, LAST = PRICE_ROUNDS };
    Choice kept{INF, 1};
    Stepper of_free{};
    for (int round = UNPRICED;; ++round) {
      const Choice choice = choose(round < 0);
      if (round > LAST) return kept.unit;
      if (round == UNPRICED) {
        bool overloads = false;
        for (int expert : team.share(count)) overloads |= experts[expert].load > capacity;
        if (!team.any(overloads)) return 1;
        price_by_means((kept = choice).unit);
        continue;
      }
      if (round == EVENED && !(choice.bound < kept.bound)) {
        for (int expert : team.share(count)) prices[expert] = 0;
        continue;
      }
      if (round == EVENED) kept = choice, round = 0;
      if (round == 0) {
        of_free = {0.7f * top_k * kept.unit, 0};
        for (int expert : team.share(count)) experts[expert].stepper = of_free;
      }
      const bool is_better = round == 0 || choice.bound <= kept.bound;
      if (is_better) kept.bound = choice.bound;
      if (is_better && (keep_prices(of_free, kept.unit) || round == LAST)) return kept.unit;
      step_prices(of_free, round == LAST ? 0 : is_better ? 1 : 0.5f, kept.unit);
    }
  }

  DEVICE u64* lane_of(int token, int source, int round) const {
    const u32 dealt = min(experts[source].excess, int(args.max_lanes));
    return cheapest + source * args.max_lanes + (u32(token) * (2 * round + 1) * 40503 >> 8) % dealt;
  }

  // Each token of an overloaded expert enters its cheapest move in a lane of that expert.
  DEVICE void propose(int round, bool bidding) {
    each_token([&](int token) {
      const i64* held = chosen(token);
      u64 leaving = NOTHING, best = NOTHING;
      for (int slot = live(token) ? place : top_k; slot < top_k; slot += lanes)
        if (experts[held[slot]].excess > 0)
          leaving = Least::pair(leaving, keyed(-value_of(key(token, held[slot])), slot));
      leaving = least_of_lanes(leaving);
      for (int expert = leaving == NOTHING ? count : place; expert < count; expert += lanes) {
        const u64 candidate = key(token, expert);
        bool open = candidate < best && (bidding || experts[expert].excess < 0);
        for (int slot = 0; open && slot < top_k; ++slot) open = held[slot] != expert;
        if (open) best = candidate;
      }
      best = least_of_lanes(best);
      if (place != 0 || token >= tokens) return;
      moves[token] = {int(leaving), int(best)};
      if (best != NOTHING)
        atomicMin(lane_of(token, held[int(leaving)], round), keyed(value_of(leaving) + value_of(best), token));
    });
    team.sync();
  }

  DEVICE void move_winners(int round) {
    for (int token : team.share(tokens)) {
      const Move move = moves[token];
      if (move.target < 0) continue;
      const int source = chosen(token)[move.slot];
      const u64 winner = *lane_of(token, source, round);
      if (int(winner) != token) continue;
      chosen(token)[move.slot] = move.target;
      atomicAdd(&experts[source].load, -1);
      atomicAdd(&experts[move.target].load, 1);
      atomicMin(&experts[source].least_regret, winner);
    }
    team.sync();
  }

  DEVICE int total_excess() {
    int total = 0;
    for (int expert : team.share(count)) total += max(experts[expert].excess = experts[expert].load - capacity, 0);
    return team.count(total);
  }

  DEVICE void shed(float step) {
    for (int round = 0, excess; (excess = total_excess()) > 0; ++round, step *= STEP_GROWTH) {
      const bool bidding = round < BID_ROUNDS && excess > few;
      propose(round, bidding);
      move_winners(round);
      for (int at : team.share(count * args.max_lanes)) cheapest[at] = NOTHING;
      for (int expert : team.share(count)) {
        Expert& own = experts[expert];
        const float least = own.least_regret == NOTHING ? 0 : fmaxf(value_of(own.least_regret), 0);
        if (bidding && own.excess > 0) prices[expert] = fminf(prices[expert] + least + step, HUGE_SCORE);
        own.least_regret = NOTHING;
      }
    }
  }

  DEVICE void sort_by_score() {
    for (int token : team.share(tokens)) {
      i64* held = chosen(token);
      for (int slot = 1; slot < top_k && live(token); ++slot) {
        const int expert = held[slot];
        const u64 own = keyed(-score(token, expert), expert);
        int at = slot;
        for (; at > 0 && keyed(-score(token, held[at - 1]), held[at - 1]) > own; --at) held[at] = held[at - 1];
        held[at] = expert;
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(512) route_tokens(const __grid_constant__ RouteArgs args) {
  Router router{args};
  router.begin();
  router.shed(FIRST_STEP * router.find_prices());
  router.sort_by_score();
}
