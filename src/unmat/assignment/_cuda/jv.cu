// Jonker and Volgenant's algorithm, for problems whose sides are both short. One block per problem reduces the
// rows and columns, and lets the unmatched rows bid, all at once. Its first warp searches for the few that are left.
// Invariant: cost + price - level >= 0 everywhere, and 0 on matched pairs. Only a square problem has a
// vacant column whose price is not 0.
#include "assignment/_cuda/resident.cuh"

constexpr int ID_BITS = 7;
constexpr int MAX_SIDE = 1 << ID_BITS;
constexpr int ID_MASK = MAX_SIDE - 1;

// A bid stays within this many times its pair's cost, since a sentinel as a price would round small costs away.
constexpr double LEVERAGE = 256, MAX_LEVERED_COST = 1e280;

struct Lines {
  double level[MAX_SIDE], bid[MAX_SIDE];  // of rows
  double price[MAX_SIDE];                 // of columns
  i64 scanned_at[MAX_SIDE];               // a column's distance in the last search that scanned it
  int column[MAX_SIDE];                   // of a row, or -1
  int owner[MAX_SIDE], via[MAX_SIDE];     // of a column: its row or -1, and the row from which a search reached it
  u32 claim[MAX_SIDE];                    // on a column: the highest bid's rough size above its row, or 0
  int ids[2 * MAX_SIDE];
};

constexpr int LINES_BYTES = 56 * MAX_SIDE;
static_assert(sizeof(Lines) == LINES_BYTES);

// Lane l has the lines l, l + 32, ..., of which there are OWN.
template <int OWN>
struct JvSolver : ResidentCosts {
  Lines& lines;

  DEVICE double cost(int i, int j) const { return scaled(costs[i * pitch + j]); }

  // Past the end a lane repeats the last line, which changes no minimum.
  static DEVICE int own_line(int k, int count) { return min(32 * k + lane(), count - 1); }

  DEVICE Status reduce_rows(Block& block) {
    bool invalid = false, forbidden = false;
#pragma unroll 2
    for (int i = block.warp(); i < n; i += block.warps()) {
      Comparable least = INF;
#pragma unroll
      for (int k = 0; k < OWN; ++k) {
        const Comparable x = costs[i * pitch + own_line(k, m)];
        invalid |= !is_valid(x), least = x < least ? x : least;
      }
      const double level = scaled(warp_least(least));
      invalid |= level == -INF, forbidden |= level == INF;
      if (lane() == 0) lines.level[i] = level;
    }
    if (!__syncthreads_or(invalid | forbidden)) return OPTIMAL;
    return __syncthreads_or(invalid) ? INVALID : INFEASIBLE;
  }

  DEVICE Status reduce_columns(Block& block) {
    bool forbidden = false;
#pragma unroll 2
    for (int j = block.warp(); j < m; j += block.warps()) {
      double least = INF;
#pragma unroll
      for (int k = 0; k < OWN; ++k) least = lesser(least, cost(own_line(k, n), j) - lines.level[own_line(k, n)]);
      least = warp_least(least);
      forbidden |= least == INF;
      if (lane() == 0) lines.price[j] = 0 - least;
    }
    return __syncthreads_or(forbidden) ? INFEASIBLE : OPTIMAL;
  }

  // A warp offers the price at which row i's best column is only as good as its next.
  // Ties go to a vacant column, and then to the diagonal, so a constant matrix gives the identity.
  DEVICE void bid(int i) {
    double best = INF, second = INF, paid = 0, price = 0;
    u32 rank = ~0u;
#pragma unroll
    for (int k = 0; k < OWN; ++k) {
      const int j = own_line(k, m);
      const double own_cost = cost(i, j), own_price = lines.price[j];
      const double offer = 32 * k + lane() < m ? own_cost + own_price : INF;
      const u32 own_rank = (lines.owner[j] >= 0) << ID_BITS | j - i & ID_MASK;
      second = lesser(second, greater(best, offer));
      if (offer < best || offer == best && own_rank < rank)
        best = offer, rank = own_rank, paid = own_cost, price = own_price;
    }
    const double least = warp_least(best);
    const bool is_best = (Warp().least_word(best == least ? rank : ~0u) == rank) & (best == least);
    second = warp_least(is_best ? second : best);
    if (!is_best) return;
    const double most = lesser(LEVERAGE * lesser(fabs(paid), MAX_LEVERED_COST), problem.args.magnitude);
    lines.bid[i] = greater(price, lesser(second - paid, most));
    const u32 size = __double2hiint(lines.bid[i] - price);
    atomicMax(&lines.claim[rank + i & ID_MASK], 1u << 31 | size & ~ID_MASK | i);
  }

  // The warps share out the unmatched rows, and then each column goes to its highest bidder.
  DEVICE bool hold_round(Block& block) {
    int bidders = 0;
    u32 own_bidders[OWN];
#pragma unroll
    for (int k = 0; k < OWN; ++k) {
      const bool bids = 32 * k + lane() < n && lines.column[32 * k + lane()] < 0;
      const u32 all = __ballot_sync(ALL_LANES, bids), turn = bidders + __popc(all & (1u << lane()) - 1);
      own_bidders[k] = __ballot_sync(ALL_LANES, bids && (turn & block.warps() - 1) == block.warp());
      bidders += __popc(all);
    }
    if (!bidders) return false;
#pragma unroll
    for (int k = 0; k < OWN; ++k)
      for (u32 left = own_bidders[k]; left; left &= left - 1) bid(32 * k + __ffs(left) - 1);
    block.sync();
#pragma unroll 1
    for (int j : block.share(m)) {
      const u32 claim = lines.claim[j];
      if (!claim) continue;
      const int i = claim & ID_MASK, outbid = lines.owner[j];
      const double price = lines.bid[i];
      lines.level[i] = cost(i, j) + price, lines.price[j] = price;
      lines.claim[j] = 0, lines.owner[j] = i, lines.column[i] = j;
      if (outbid >= 0) lines.column[outbid] = -1;
    }
    block.sync();
    return true;
  }

  // Dijkstra's search from an unmatched row to the nearest vacant column, then the dual update and
  // the swap along the path. Returns false if there is no such column.
  DEVICE bool augment(int start) {
    i64 distance[OWN], reached = 0;
    double open_price[OWN];  // +inf once scanned
    u32 label[OWN];          // a column under its row plus 1, so that a vacant one wins a tie
    int via[OWN] = {}, exit;
#pragma unroll
    for (int k = 0; k < OWN; ++k) {
      const int j = 32 * k + lane();
      distance[k] = UNREACHED;
      open_price[k] = j < m ? lines.price[j] : INF;
      label[k] = j < m ? lines.owner[j] + 1 << ID_BITS | j : ~0u;
    }
    for (int i = start; i >= 0;) {
      Comparable row[OWN];
#pragma unroll
      for (int k = 0; k < OWN; ++k) row[k] = costs[i * pitch + own_line(k, m)];
      const double offset = __longlong_as_double(reached) - lines.level[i];
      Nearest nearest = {};
#pragma unroll
      for (int k = 0; k < OWN; ++k) {
        const i64 through = relaxed(distance[k], row[k], open_price[k] + offset);
        via[k] = through != distance[k] ? i : via[k];
        distance[k] = through;
        if (k == 0 || through < nearest.distance + (label[k] < nearest.label)) nearest = {through, label[k]};
      }
      nearest = nearest_of_warp(nearest);
      if (nearest.distance == UNREACHED) return false;
      reached = max(reached, nearest.distance);  // Rounding can leave it just below.
      i = int(nearest.label >> ID_BITS) - 1, exit = nearest.label & ID_MASK;
      if (lane() == 0) lines.scanned_at[exit] = reached;
#pragma unroll
      for (int k = 0; k < OWN; ++k)
        if (label[k] == nearest.label) distance[k] = UNREACHED, open_price[k] = INF;
    }
    __syncwarp();
#pragma unroll
    for (int k = 0; k < OWN; ++k) {
      const int j = 32 * k + lane();
      if (j >= m || open_price[k] < INF) continue;
      const double rise = __longlong_as_double(reached) - __longlong_as_double(lines.scanned_at[j]);
      lines.price[j] += rise, lines.via[j] = via[k];
      if (label[k] > ID_MASK) lines.level[(label[k] >> ID_BITS) - 1] += rise;
    }
    __syncwarp();
    if (lane() == 0) {
      lines.level[start] += __longlong_as_double(reached);
      for (int j = exit; j >= 0;) {
        const int i = lines.via[j], left = lines.column[i];
        lines.owner[j] = i, lines.column[i] = j;
        j = left;
      }
    }
    __syncwarp();
    return true;
  }

  DEVICE Status match_the_rest() {
    for (int first = 0; first < n; first += 32) {
      u32 unmatched = __ballot_sync(ALL_LANES, first + lane() < n && lines.column[first + lane()] < 0);
      for (; unmatched; unmatched &= unmatched - 1)
        if (!augment(first + __ffs(unmatched) - 1)) return INFEASIBLE;
    }
    return OPTIMAL;
  }

  // The least price becomes 0, which a pair at the limit then has.
  DEVICE void report() const {
    Warp warp;
    double least = INF, total = 0, gap = 0;
#pragma unroll 1
    for (int j : warp.share(m)) least = lesser(least, lines.price[j]);
    least = warp.least(least);
#pragma unroll 1
    for (int i : warp.share(n)) {
      const int j = lines.column[i];
      const double level = lines.level[i] - least, price = lines.price[j] - least;
      total += problem.report_row(i, j, cost(i, j), level);
      gap += fabs(cost(i, j) + price - level);
      problem.report_price(j, price);
    }
    total = warp.sum(total), gap = warp.sum(gap);
    if (lane() == 0) problem.report_summary(OPTIMAL, total, gap);
  }

  DEVICE void solve(Block& block) {
    Status status = reduce_rows(block);
    if (status == OPTIMAL && n == m) status = reduce_columns(block);
    // Later rounds match so few that a search is quicker, and bidding need never end.
    int rounds = status == OPTIMAL ? 3 + n / 8 : 0;
    while (rounds-- && hold_round(block)) continue;
    if (block.warp() > 0) return;
    if (status == OPTIMAL) status = match_the_rest();
    if (status == OPTIMAL) report();
    else if (lane() == 0) problem.report_summary(status);
  }
};

// The number of warps is a power of two.
extern "C" __global__ void __launch_bounds__(512, 2) solve_by_jv(const __grid_constant__ Args args) {
  Lines& lines = *reinterpret_cast<Lines*>(shared_memory() + GROUP_BYTES);
  Block block;
  const Problem problem(block, args, blockIdx.x, lines.ids);
  ResidentCosts costs{problem, reinterpret_cast<Comparable*>(&lines + 1)};
  if (costs.n > 0) costs.load(block);
#pragma unroll 1
  for (int k : block.share(costs.m)) lines.price[k] = lines.claim[k] = 0, lines.column[k] = lines.owner[k] = -1;
  problem.clear_result(block);
  block.sync();
  if (costs.m <= 32) JvSolver<1>{costs, lines}.solve(block);
  else if (costs.m <= 64) JvSolver<2>{costs, lines}.solve(block);
  else JvSolver<MAX_SIDE / 32>{costs, lines}.solve(block);
}
