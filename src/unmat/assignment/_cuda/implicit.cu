// The candidate-list solver when costs come from two sets of points. The host alternates
// advance_lists with kernels that make the lists it asks for. Problems come with no masks and no
// more rows than columns, and `args.cost` is a tile of the queued rows.
#include "assignment/_cuda/stages.cuh"

constexpr int PROGRESS_BYTES = 256;
static_assert(sizeof(Progress) <= PROGRESS_BYTES);

struct ImplicitArgs {
  ListArgs list;
  Progress* progress;
  double* quote;
  int* queue;
};

struct ScreenArgs {
  ImplicitArgs implicit;
  const double* x;
  const double* y;
  i64 dimensions;
  i64 is_distance;      // |x - y|^2, or else x . y
  i64 queued;           // rows
  i64 slots;            // per row
  const float* values;  // the best screened value in each slot
  const int* columns;
  const double* unit;    // a screened value times this, plus the row's offset, is cost + price
  const double* offset;
  const float* runner_up;  // per row: the least value that its slots dropped
  const double* error;   // per row: of its screened values, besides their own rounding
  u8* unsure;            // per row: set when only exact costs can make its list
};

DEVICE Arrays arrays_of(const ImplicitArgs& all) {
  Arena arena{nullptr, 0, all.list.workspace};
  Arrays arrays(arena, all.list.args.rows, all.list.args.cols);
  arrays.quote = all.quote;
  arrays.queue = all.queue;
  return arrays;
}

#if ADVANCES

extern "C" __global__ void __launch_bounds__(512, 1) advance_lists(const __grid_constant__ ImplicitArgs all) {
  Team team(all.list.team_blocks, all.list.mailboxes);
  const Problem problem(team, all.list.args, 0, nullptr);
  share_arrays(arrays_of(all));
  Market market{team, problem.rows.count, problem.cols.count, *all.progress};
  advance(market, problem);
  team.sync();
  if (team.rank() == 0) *all.progress = market.now;
}

#else

// One block per row of the tile.
extern "C" __global__ void __launch_bounds__(512, 2) relist_from_tile(const __grid_constant__ ImplicitArgs all) {
  Block block;
  const Problem problem(block, all.list.args, 0, nullptr);
  const int i = all.queue[blockIdx.x];
  arrays_of(all).relist<8>(block, problem, problem.row(blockIdx.x), i, all.progress->width);
}

DEVICE double exact_cost(const ScreenArgs& screen, int i, int j) {
  Warp warp;
  double sum = 0;
  for (int d : warp.share(screen.dimensions)) {
    const double x = screen.x[i * screen.dimensions + d], y = screen.y[j * screen.dimensions + d];
    sum += screen.is_distance ? (x - y) * (x - y) : x * y;
  }
  return warp.sum(sum) * screen.implicit.list.args.factor;
}

// One warp per row. Screened values only choose the columns and, less their error, give the bound;
// the listed costs are computed in float64.
extern "C" __global__ void __launch_bounds__(128, 4) relist_from_screen(const __grid_constant__ ScreenArgs screen) {
  const i64 k = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (k >= screen.queued) return;
  const Arrays arrays = arrays_of(screen.implicit);
  const int i = arrays.queue[k];
  const double unit = *screen.unit, width = screen.implicit.progress->width;
  Warp warp;
  const auto screened = [&](int slot) { return screen.values[k * screen.slots + slot] * unit; };
  const Shortlist best = shortlist<16>(warp, i, screen.slots, width, screened);
  const i64 picked = k * screen.slots + best.position;
  const int own = best.position >= 0 && screen.values[picked] < INF ? screen.columns[picked] : -1;
  double cost = INF;
  for (int slot = 0; slot < LIST; ++slot) {
    const int j = __shfl_sync(ALL_LANES, own, slot);
    const double exact = j < 0 ? INF : exact_cost(screen, i, j);
    if (slot == lane()) cost = exact;
  }
  if (lane() < LIST) arrays.store_entry(screen.implicit.list.args.rows, i, lane(), own, cost);
  const double best_listed = warp.least(own < 0 ? INF : cost + arrays.quote[own]);
  if (lane() != 0) return;
  const double dropped = screen.runner_up[k] * unit, rest = fmin(best.bound, dropped);
  const double bound = rest == INF ? INF : rest - fabs(rest) * 0x1p-21 - screen.error[i] + screen.offset[i];
  arrays.bound[i] = bound;
  // Slots keep the first of their ties, so rows with many ties would all get the same list.
  const bool crowded = best.bound == best.least && dropped <= best.least + width;
  screen.unsure[k] = crowded || !(best_listed - bound <= width);
}

#endif
