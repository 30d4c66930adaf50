// The state of the candidate-list solver (docs/assignment-design.md tells the method).
//
// Each row lists its LIST best columns by cost + price, with a bound on all the others. Prices
// only rise, so a bound stays true until the row's list is made again. Whenever a decision could
// depend on an unlisted column, the row is queued and the solver pauses for a pass over its costs.
// Invariant outside the auction: a matched row pays at most `allowance` more than its best offer.
#include "_core/_cuda/arena.cuh"
#include "assignment/_cuda/problem.cuh"
#include "assignment/_cuda/shortlist.cuh"

enum Stage { RESET, INSPECT, OPEN_PHASE, RELAX, OPEN_LEVEL, BID, TIGHTEN, DONE };

// Every thread holds the same copy. It outlives a launch when the host makes the lists.
struct Progress {
  int stage;       // the host reads these two
  int queued;      // rows in the queue
  int unmatched;
  int status;
  double width;    // of a tie, in the lists that the queue asks for
  double allowance;
  u32 queue_start;
  int queue_epoch;
  u32 tick;        // numbers the rounds of claims, so that old claims need no clearing

  int gain;        // rows that the last phase matched
  double rise;     // the most that this phase adds to a price
  double last_rise;
  double floor;    // the least price
  bool draining;   // all rows are matched; unmatched columns are being brought down to the floor
  bool checked;    // the queued rows were listed at this phase's present prices

  bool auctioned;  // the auction has run
  bool warm;       // prices come from it
  int climbs_left;
  int rounds, refreshes;
  double epsilon, first_epsilon;
};

// Four entries of a list. A row's quarters lie `rows` apart, so a warp reads each with wide loads.
template <class T>
struct alignas(16) Quarter { T at[4]; };

constexpr int QUARTERS = LIST / 4;

struct Arrays {
  // Per column.
  double* price;
  double* quote;     // the prices at which queued rows are to be listed
  double* label[2];  // how far the price can rise before a row would move towards a vacant column
  u64* claim;
  int* owner;        // or -1
  // Per row.
  int* column;       // or -1
  double* paid;      // the cost of that pair
  double* bound;
  double* level;     // cost + price of its pair, or of its best offer, when the phase opened
  double* reach;     // its label
  int* next;         // the column that gave the label
  double* next_cost;
  int* target;       // scratch for one step, such as the column that it claims
  int* queued_in;    // the last epoch in which it was queued
  int* queue;
  u32* queue_end;
  Quarter<int>* listed;
  Quarter<double>* listed_cost;  // +inf in an empty slot
  Quarter<double>* listed_slack;  // above the row's level, for rows that registers do not hold

  DEVICE Arrays(Arena& arena, i64 n, i64 m) {
    queue_end = arena.take<u32>(1);
    price = arena.take<double>(m);
    label[0] = arena.take<double>(m);
    label[1] = arena.take<double>(m);
    quote = arena.take<double>(m);
    claim = arena.take<u64>(m);
    owner = arena.take<int>(m);
    column = arena.take<int>(n);
    target = arena.take<int>(n);
    next = arena.take<int>(n);
    reach = arena.take<double>(n);
    bound = arena.take<double>(n);
    paid = arena.take<double>(n);
    next_cost = arena.take<double>(n);
    listed = arena.take<Quarter<int>>(QUARTERS * n);
    listed_cost = arena.take<Quarter<double>>(QUARTERS * n);
    level = arena.take<double>(n);
    queued_in = arena.take<int>(n);
    queue = arena.take<int>(n);
    listed_slack = arena.take<Quarter<double>>(QUARTERS * n);
  }

  DEVICE void store_entry(int n, int i, int slot, int j, double cost) const {
    listed[slot / 4 * n + i].at[slot % 4] = max(j, 0);
    listed_cost[slot / 4 * n + i].at[slot % 4] = j < 0 ? INF : cost;
  }

  // Returns the offer of the entry that this thread stored, if any.
  DEVICE double store_list(int rank, const Problem& problem, const Element* costs, int i, const Shortlist& best) const {
    if (rank >= LIST) return INF;
    const double cost = problem.cost(problem.stored(costs, max(best.position, 0)));
    store_entry(problem.rows.count, i, rank, best.position, cost);
    if (rank == 0) bound[i] = best.bound;
    return best.position < 0 ? INF : cost + quote[best.position];
  }

  // Makes row i's list from its stored costs. With a BATCH of 0, it has only the code that takes any of them.
  template <int BATCH, class Threads>
  DEVICE void relist(Threads& threads, const Problem& problem, const Element* costs, int i, double width) const {
    const double* prices = quote;
    const auto plain = [&](int j) { return widened(costs[j]) * problem.args.factor + prices[j]; };
    const auto general = [&](int j) { return problem.checked_cost(problem.stored(costs, j)) + prices[j]; };
    const bool is_plain = !IS_INTEGER && !problem.cols.ids && problem.cols.stride == 1 && problem.args.limit == INF;
    const Shortlist best = BATCH && is_plain ? shortlist<BATCH ? BATCH : 4>(threads, i, problem.cols.count, width, plain)
                                             : shortlist<4>(threads, i, problem.cols.count, width, general);
    store_list(threads.rank(), problem, costs, i, best);
  }
};

// Twenty addresses would crowd the registers, so they are kept in shared memory.
constexpr int ARRAYS_BYTES = 256;
static_assert(sizeof(Arrays) <= ARRAYS_BYTES);

DEVICE const Arrays& state() { return *reinterpret_cast<Arrays*>(shared_memory() + GROUP_BYTES); }

DEVICE void share_arrays(const Arrays& arrays) {
  if (threadIdx.x == 0) const_cast<Arrays&>(state()) = arrays;
  __syncthreads();
}

struct Choice {
  double value;
  int slot;
};

// The first of the least, by a tree: a chain of LIST comparisons would take four times as long.
template <int COUNT>
DEVICE Choice first_least(const double* values, int slot = 0) {
  if constexpr (COUNT == 1) {
    return {values[slot], slot};
  } else {
    const Choice a = first_least<COUNT / 2>(values, slot), b = first_least<COUNT / 2>(values, slot + COUNT / 2);
    return b.value < a.value ? b : a;
  }
}

// A row's list at the standing prices.
struct Offers {
  int column[LIST];
  double value[LIST];  // cost + price
};

// A thread always handles the same rows, so what only a row's thread touches needs no barrier.
struct Market {
  Team& team;
  const int n, m;
  Progress now;

  DEVICE int listed(int i, int slot) const { return state().listed[slot / 4 * n + i].at[slot % 4]; }
  DEVICE double listed_cost(int i, int slot) const { return state().listed_cost[slot / 4 * n + i].at[slot % 4]; }
  DEVICE double outlay(int i) const { return state().paid[i] + state().price[state().column[i]]; }

  DEVICE Offers offers(int i) const {
    Offers offers;
#pragma unroll
    for (int quarter = 0; quarter < QUARTERS; ++quarter) {
      const Quarter<int> columns = state().listed[quarter * n + i];
      const Quarter<double> costs = state().listed_cost[quarter * n + i];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        offers.column[4 * quarter + k] = columns.at[k];
        offers.value[4 * quarter + k] = costs.at[k] + state().price[columns.at[k]];
      }
    }
    return offers;
  }

  DEVICE double best_listed(int i) const { return first_least<LIST>(offers(i).value).value; }

  // No column offers row i less than this.
  DEVICE double best_possible(int i) const { return lesser(best_listed(i), state().bound[i]); }

  DEVICE void match(int i, int j, double cost) const {
    state().owner[j] = i;
    state().column[i] = j;
    state().paid[i] = cost;
  }

  DEVICE void release(int i) const {
    state().owner[state().column[i]] = -1;
    state().column[i] = -1;
  }

  DEVICE void release_overpaying(double excess) {
    for (int i : team.share(n))
      if (state().column[i] >= 0 && outlay(i) - best_possible(i) > excess) release(i);
    team.sync();
  }

  template <class Test>
  DEVICE int count(int size, Test test) {
    int passed = 0;
    for (int k : team.share(size)) passed += test(k);
    return team.count(passed);
  }

  DEVICE int count_unmatched() { return now.unmatched = count(n, [&](int i) { return state().column[i] < 0; }); }

  // Finds the floor, and counts the unmatched columns above it. An optimum has none.
  DEVICE int count_overpriced() {
    double least = INF;
    for (int j : team.share(m)) least = lesser(least, state().price[j]);
    now.floor = team.least(least);
    return count(m, [&](int j) { return state().owner[j] < 0 && state().price[j] > now.floor; });
  }

  // The largest claim wins: the latest, then the highest, then that of the first row.
  DEVICE void stake(int j, int i, int steps) const {
    atomicMax(&state().claim[j], u64(now.tick) << 34 | u64(steps) << 26 | (ROW_BITS - i));
  }
  DEVICE bool won(int j, int i) const { return (state().claim[j] & ROW_BITS) == ROW_BITS - i; }
  DEVICE int steps_claimed(int j) const { return u8(state().claim[j] >> 26); }
  static constexpr u64 ROW_BITS = (1 << 26) - 1;

  DEVICE void clear_queue() {
    now.queue_start += now.queued;
    now.queued = 0;
    ++now.queue_epoch;
  }

  // Adds the rows that pass `test`. The order of the queue varies, and affects nothing.
  template <class Test>
  DEVICE void enqueue(Test test) {
    now.queued += count(n, [&](int i) {
      if (state().queued_in[i] == now.queue_epoch || !test(i)) return false;
      state().queued_in[i] = now.queue_epoch;
      state().queue[atomicAdd(state().queue_end, 1u) - now.queue_start] = i;
      return true;
    });
  }

  // Queues just the rows that pass `test`, at the standing prices.
  template <class Test>
  DEVICE void request_lists(double width, Test test) {
    for (int j : team.share(m)) state().quote[j] = state().price[j];
    now.width = width;
    clear_queue();
    enqueue(test);
  }
};
