// Shortest augmenting paths, for problems that have few rows and fit in shared memory.
// One block per problem loads it and matches greedily; its first warp then does the searches.
//
// Only matched columns have a price, so a search follows just those, each in a "seat" that a lane
// holds in registers, and each row's cheapest vacant column. A step costs the same at any width.
// Invariant: cost + price - level >= 0 everywhere, and 0 on matched pairs.
#include "assignment/_cuda/resident.cuh"

constexpr int MAX_SEATS = 4;        // per lane
constexpr int NOBODY = 0x7fffffff;  // larger than any row, so that atomicMin can claim a column

struct Row {
  double level;        // its dual
  double vacant_cost;  // of its cheapest vacant column; stale once that is taken
  int vacant;
  int seat;            // or -1
};

// Seat s is opened by the search from row s, and keeps its column for good.
struct Seat {
  double price;
  int column;  // or -1
  int row;
  int via;     // the row from which the last search reached it
};

struct PathSolver : ResidentCosts {
  Row* rows;
  Seat* seats;
  int* taker;  // per column: the first row that took it, or NOBODY

  struct Vacancy {
    double cost;  // -inf if the row has an invalid entry
    int column;
  };

  // A warp finds row i's cheapest column, of all or of the vacant ones. A forbidden column counts,
  // since a limit makes it usable. Ties go to the diagonal, so a constant matrix gives the identity.
  template <bool ALL>
  DEVICE Vacancy cheapest(int i) const {
    Comparable least = INF;
    u32 choice = NOBODY;
    bool valid = true;
#pragma unroll 5
    for (int j = lane(); j < m; j += 32) {
      const Comparable x = costs[i * pitch + j];
      if (ALL) valid &= is_valid(x);
      if (ALL ? x < least : (x <= least) & (taker[j] == NOBODY)) least = x, choice = j;
    }
    if (ALL && costs[i * pitch + i] == least) choice = i;
    const Comparable own = valid ? least + 0 : Comparable(-INF), best = warp_least(own);
    const u32 first = Warp().least_word(own != best ? ~0u : choice == i ? 0 : choice + 1);
    const int column = first == 0 || first > m ? i : first - 1;
    return {scaled(best), column};
  }

  // Gives each column to the first row that likes it best, and finds every row's cheapest vacancy.
  DEVICE Status match_greedily(Block& block) {
    u32 invalid = 0, forbidden = 0;
    for (int i = block.warp(); i < n; i += block.warps()) {
      const Vacancy best = cheapest<true>(i);
      invalid |= best.cost == -INF;
      forbidden |= best.cost == INF;
      if (lane() > 0) continue;
      rows[i].level = best.cost;
      seats[i] = {0, best.column, i};
      atomicMin(&taker[best.column], i);
    }
    if (__syncthreads_or(invalid | forbidden)) return __syncthreads_or(invalid) ? INVALID : INFEASIBLE;
    for (int i = block.warp(); i < n; i += block.warps()) {
      const Vacancy best = cheapest<false>(i);
      if (lane() > 0) continue;
      const bool won = taker[seats[i].column] == i;
      rows[i] = {rows[i].level, best.cost, best.column, won ? i : -1};
      if (!won) seats[i].column = -1;
    }
    block.sync();
    return OPTIMAL;
  }

  // Dijkstra's search from an unmatched row to the nearest vacant column, then the dual update and
  // the swap along the path. Returns false if there is no such column.
  template <int SEATS>
  DEVICE bool augment(int start) {
    i64 distance[SEATS], scanned_at[SEATS];
    double open_price[SEATS];  // +inf once scanned
    int column[SEATS], row[SEATS], via[SEATS] = {};
#pragma unroll
    for (int k = 0; k < SEATS; ++k) {
      const Seat seat = seats[min(32 * k + lane(), n - 1)];
      const bool open = 32 * k + lane() < n && seat.column >= 0;
      distance[k] = scanned_at[k] = UNREACHED;
      open_price[k] = open ? seat.price : INF;
      column[k] = open ? seat.column : 0;
      row[k] = open ? seat.row : NOBODY;
    }
    i64 reached = 0, exit = UNREACHED;
    int exit_row = start;
    for (int i = start;;) {
      const Row here = rows[i];
      const bool stale = taker[here.vacant] != NOBODY;
      const double offset = __longlong_as_double(reached) - here.level;
      const auto no_nearer = [&](double x) { return max(reached, __double_as_longlong(x)); };
      i64 leaving = no_nearer(here.vacant_cost + offset);
      Nearest nearest = {};
#pragma unroll
      for (int k = 0; k < SEATS; ++k) {
        const i64 through = relaxed(distance[k], costs[i * pitch + column[k]], open_price[k] + offset);
        via[k] = through != distance[k] ? i : via[k];
        distance[k] = through;
        if (k == 0 || through < nearest.distance) nearest = {through, u32(row[k])};
      }
      nearest = nearest_of_warp(nearest);
      const int next = nearest.label;
      const i64 least = max(reached, nearest.distance);  // Rounding can leave it just below.

      // A stale vacancy is still a lower bound, so it is looked at again only if it could matter.
      if (stale & (leaving < exit)) {
        const Vacancy best = cheapest<false>(i);
        __syncwarp();
        if (lane() == 0) rows[i].vacant_cost = best.cost, rows[i].vacant = best.column;
        leaving = no_nearer(best.cost + offset);
      }
      exit_row = leaving < exit ? i : exit_row;
      exit = min(exit, leaving);
      if (exit <= least) break;
      reached = least;
      i = next;
#pragma unroll
      for (int k = 0; k < SEATS; ++k)
        if (row[k] == next) scanned_at[k] = reached, distance[k] = UNREACHED, open_price[k] = INF;
    }
    if (exit == UNREACHED) return false;
    __syncwarp();
#pragma unroll
    for (int k = 0; k < SEATS; ++k) {
      if (scanned_at[k] == UNREACHED) continue;
      const double rise = __longlong_as_double(exit) - __longlong_as_double(scanned_at[k]);
      seats[32 * k + lane()].price += rise;
      seats[32 * k + lane()].via = via[k];
      rows[row[k]].level += rise;
    }
    __syncwarp();
    if (lane() == 0) {
      rows[start].level += __longlong_as_double(exit);
      seats[start].column = rows[exit_row].vacant;
      taker[rows[exit_row].vacant] = start;
      for (int i = exit_row, seat = start; seat >= 0;) {
        const int left = rows[i].seat;
        rows[i].seat = seat;
        seats[seat].row = i;
        seat = left;
        i = seats[max(left, 0)].via;
      }
    }
    __syncwarp();
    return true;
  }

  template <int SEATS>
  DEVICE Status match_the_rest() {
    for (int first = 0; first < n; first += 32) {
      // Later swaps change a matched row's seat, but never whether it has one.
      u32 unmatched = __ballot_sync(ALL_LANES, first + lane() < n && rows[first + lane()].seat < 0);
      for (; unmatched; unmatched &= unmatched - 1)
        if (!augment<SEATS>(first + __ffs(unmatched) - 1)) return INFEASIBLE;
    }
    return OPTIMAL;
  }

  DEVICE void report() const {
    Warp warp;
    double total = 0, gap = 0;
#pragma unroll 1
    for (int s : warp.share(n)) {
      const Seat seat = seats[s];
      const double cost = scaled(costs[seat.row * pitch + seat.column]), level = rows[seat.row].level;
      total += problem.report_row(seat.row, seat.column, cost, level);
      gap += fabs(cost + seat.price - level);
      problem.report_price(seat.column, seat.price);
    }
    total = warp.sum(total);
    gap = warp.sum(gap);
    if (lane() == 0) problem.report_summary(OPTIMAL, total, gap);
  }
};

extern "C" __global__ void __launch_bounds__(640, 1) solve_by_paths(const __grid_constant__ Args args) {
  const int short_side = min(int(args.rows), int(args.cols)), long_side = max(int(args.rows), int(args.cols));
  Row* rows = reinterpret_cast<Row*>(shared_memory() + GROUP_BYTES);
  Seat* seats = reinterpret_cast<Seat*>(rows + short_side);
  int* taker = reinterpret_cast<int*>(seats + short_side);
  int* ids = taker + long_side;
  Comparable* costs = reinterpret_cast<Comparable*>(ids + long_side + (short_side + 1) / 2 * 2);

  Block block;
  const Problem problem(block, args, blockIdx.x, ids);
  PathSolver solver{{problem, costs}, rows, seats, taker};
  const int n = solver.n, m = solver.m;
  if (n > 0) solver.load(block);
#pragma unroll 1
  for (int j : block.share(m)) taker[j] = NOBODY;
  problem.clear_result(block);
  block.sync();
  Status status = solver.match_greedily(block);
  if (block.warp() > 0) return;
  if (status == OPTIMAL)
    status = n <= 32   ? solver.match_the_rest<1>()
             : n <= 64 ? solver.match_the_rest<2>()
                       : solver.match_the_rest<MAX_SEATS>();
  if (status == OPTIMAL) solver.report();
  else if (lane() == 0) problem.report_summary(status);
}
