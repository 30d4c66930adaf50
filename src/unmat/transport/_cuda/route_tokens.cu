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

constexpr int PRICE_ROUNDS = 48, BID_ROUNDS = 512;
constexpr float FIRST_STEP = 0.03f, STEP_GROWTH = 1.01f, FEW = 0.003f, HUGE_SCORE = 1e30f;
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

struct Expert {
  u64 least_regret;  // of the tokens that it shed in this round
  int load, excess;  // The load changes during a round, and the excess does not.
  float gain;
  int unused;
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
  int capacity = 0;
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

  // Gives each token its best experts, and counts the loads. Can also return the typical gap to the next best.
  DEVICE float choose(bool measure) {
    for (int expert : team.block.share(count)) block_loads[expert] = 0;
    __syncthreads();
    double log_gaps = 0;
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
          if (wanted) atomicAdd(block_loads + int(best), 1);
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
    gaps = team.count(gaps);
    return measure && gaps ? exp(team.sum(log_gaps) / gaps) : 1;
  }

  DEVICE void begin() {
    int present = 0;
    for (int token : team.share(tokens)) present += live(token);
    for (int expert : team.share(count)) experts[expert] = {NOTHING, 0, 0, 0, 0}, prices[expert] = 0;
    for (int at : team.share(count * args.max_lanes)) cheapest[at] = NOTHING;
    present = team.count(present);
    capacity = ceil(lesser(args.capacity_factor * present * top_k / count, present) * (1 - 0x1p-50));
    few = FEW * present * top_k;
  }

  DEVICE int priced_excess(int expert) const {
    const int excess = experts[expert].load - capacity;
    return prices[expert] == 0 ? max(excess, 0) : excess;
  }

  DEVICE void find_prices(float unit) {
    for (int round = 0; round < PRICE_ROUNDS; ++round) {
      int imbalance = 0;
      for (int expert : team.share(count)) imbalance += abs(priced_excess(expert));
      if (team.count(imbalance) <= 2 * few) return;
      for (int expert : team.share(count)) {
        Expert& own = experts[expert];
        const int excess = priced_excess(expert);
        const i64 agreement = i64(excess) * own.excess;
        own.gain = round == 0 ? unit : own.gain * (agreement > 0 ? 1.4f : agreement < 0 ? 0.5f : 1);
        own.excess = excess;
        own.load = 0;
        prices[expert] = fminf(fmaxf(prices[expert] + own.gain * fminf(float(excess) / capacity, 1), 0), HUGE_SCORE);
      }
      team.sync();
      choose(false);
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
  const float unit = router.choose(true);
  router.find_prices(unit);
  router.shed(FIRST_STEP * unit);
  router.sort_by_score();
}
