// The state of the candidate-list solver (docs/design.md tells the method).
//
// Each row lists its LIST best columns by cost + price, with a bound on all the others. Prices
// only rise, so a bound stays true until the row's list is made again. Whenever a decision could
// depend on an unlisted column, the row is queued and the solver pauses for a pass over its costs.
// Invariant outside the auction: a matched row pays at most `allowance` more than its best offer.
#include "_core/kernels/arena.cuh"
#include "assignment/kernels/problem.cuh"
#include "assignment/kernels/shortlist.cuh"

enum Stage { RESET, INSPECT, OPEN_PHASE, RELAX, OPEN_LEVEL, BID, TIGHTEN, DONE };

// Every thread holds the same copy. It outlives a launch when the host makes the lists.
struct Progress {
  int stage;       // the host reads these three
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

  bool auctioned;  // the auction has had its turn
  bool warm;       // prices come from it
  int climbs_left;
  int rounds, refreshes;
  double epsilon, first_epsilon;
};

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
  int* target;       // what it claims in this round
  int* queued_in;    // the last epoch in which it was queued
  int* queue;
  u32* queue_end;
  // Per list entry, at [slot * rows + row] so that a warp's rows are adjacent.
  int* listed;
  double* listed_cost;  // +inf in an empty slot
  double* listed_slack;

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
    listed = arena.take<int>(LIST * n);
    listed_cost = arena.take<double>(LIST * n);
    listed_slack = arena.take<double>(LIST * n);
    paid = arena.take<double>(n);
    next_cost = arena.take<double>(n);
    level = arena.take<double>(n);
    queued_in = arena.take<int>(n);
    queue = arena.take<int>(n);
  }

  DEVICE void store_entry(int n, int i, int slot, int j, double cost) const {
    listed[slot * n + i] = max(j, 0);
    listed_cost[slot * n + i] = j < 0 ? INF : cost;
  }

  // Makes row i's list from its stored costs.
  template <class Threads>
  DEVICE void relist(Threads& threads, const Problem& problem, const Element* costs, int i, double width) const {
    const double* prices = quote;
    const Shortlist best = shortlist(threads, i, problem.cols.count, width, [&](int j) {
      return problem.checked_cost(problem.stored(costs, j)) + prices[j];
    });
    if (threads.rank() >= LIST) return;
    const double cost = problem.cost(problem.stored(costs, max(best.position, 0)));
    store_entry(problem.rows.count, i, threads.rank(), best.position, cost);
    if (threads.rank() == 0) bound[i] = best.bound;
  }
};

// A thread always handles the same rows, so what only a row's thread touches needs no barrier.
struct Market : Arrays {
  Team& team;
  const int n, m;
  Progress now;

  DEVICE Market(const Arrays& arrays, Team& team, int n, int m, const Progress& progress)
      : Arrays(arrays), team(team), n(n), m(m), now(progress) {}

  DEVICE double offer(int i, int slot) const { return listed_cost[slot * n + i] + price[listed[slot * n + i]]; }
  DEVICE double outlay(int i) const { return paid[i] + price[column[i]]; }

  DEVICE double best_listed(int i) const {
    double best = INF;
#pragma unroll
    for (int slot = 0; slot < LIST; ++slot) best = fmin(best, offer(i, slot));
    return best;
  }

  // No column offers row i less than this.
  DEVICE double best_possible(int i) const { return fmin(best_listed(i), bound[i]); }

  DEVICE void match(int i, int j, double cost) const {
    owner[j] = i;
    column[i] = j;
    paid[i] = cost;
  }

  DEVICE void release(int i) const {
    owner[column[i]] = -1;
    column[i] = -1;
  }

  DEVICE void release_overpaying(double excess) {
    for (int i : team.share(n))
      if (column[i] >= 0 && outlay(i) - best_possible(i) > excess) release(i);
    team.sync();
  }

  template <class Test>
  DEVICE int count(int size, Test test) {
    int passed = 0;
    for (int k : team.share(size)) passed += test(k);
    return team.count(passed);
  }

  DEVICE int count_unmatched() { return now.unmatched = count(n, [&](int i) { return column[i] < 0; }); }

  // Finds the floor, and counts the unmatched columns above it. An optimum has none.
  DEVICE int count_overpriced() {
    double least = INF;
    for (int j : team.share(m)) least = fmin(least, price[j]);
    now.floor = team.least(least);
    return count(m, [&](int j) { return owner[j] < 0 && price[j] > now.floor; });
  }

  // The largest claim wins: the latest, then the highest, then that of the first row.
  DEVICE void stake(int j, int i, int steps) const {
    atomicMax(&claim[j], u64(now.tick) << 34 | u64(steps) << 26 | (ROW_BITS - i));
  }
  DEVICE bool won(int j, int i) const { return (claim[j] & ROW_BITS) == ROW_BITS - i; }
  DEVICE int steps_claimed(int j) const { return u8(claim[j] >> 26); }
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
      if (queued_in[i] == now.queue_epoch || !test(i)) return false;
      queued_in[i] = now.queue_epoch;
      queue[atomicAdd(queue_end, 1u) - now.queue_start] = i;
      return true;
    });
  }

  // Queues just the rows that pass `test`, at the standing prices.
  template <class Test>
  DEVICE void request_lists(double width, Test test) {
    for (int j : team.share(m)) quote[j] = price[j];
    now.width = width;
    clear_queue();
    enqueue(test);
  }
};
