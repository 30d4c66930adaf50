// The candidate-list solver on stored costs, whole, in one launch. A team of blocks takes each
// problem; a team of one keeps as much of its state as fits in shared memory.
// Rows are read up to hundreds of times, so with ROUNDS_DOWN, float64 costs are listed from a float32 copy.
#include "assignment/_cuda/stages.cuh"

DEVICE void round_down(Team& team, const Problem& problem, float* rounded) {
  for (int i = team.warp(); i < problem.rows.count; i += team.warps()) {
    const Element* costs = problem.row(i);
    float* row = rounded + i64(i) * problem.cols.count;
    const auto cost = [&](int j) { return problem.checked_cost(problem.stored(costs, j)); };
    Warp warp;
    visit_values<8>(warp, problem.cols.count, cost, [row](int j, double x) { row[j] = __double2float_rd(x); });
  }
}

template <int BATCH, class Threads>
DEVICE void relist_row(Threads& threads, const Problem& problem, const float* rounded, int i, double width) {
  if (ROUNDS_DOWN) {
    const float* row = rounded + i64(i) * problem.cols.count;
    const double* prices = state().quote;
    const Shortlist best =
        shortlist<BATCH>(threads, i, problem.cols.count, width, [&](int j) { return row[j] + prices[j]; });
    // The bound holds in any case. The list must also have the best column, which near-ties could crowd out.
    if (threads.least(state().store_list(threads.rank(), problem, problem.row(i), i, best)) - best.bound <= width) return;
  }
  state().relist<ROUNDS_DOWN ? 0 : BATCH>(threads, problem, problem.row(i), i, width);
}

DEVICE void relist_queue(Market& market, const Problem& problem, const float* rounded) {
  Team& team = market.team;
  // A warp reads a long row slowly, so whole blocks take the rows when there are few.
  const bool by_block = market.m >= 4 * team.block.size() && market.now.queued <= 4 * team.blocks;
  if (by_block) {
    for (int k = team.member; k < market.now.queued; k += team.blocks)
      relist_row<8>(team.block, problem, rounded, state().queue[k], market.now.width);
  } else {
    Warp warp;
    for (int k = team.warp(); k < market.now.queued; k += team.warps())
      relist_row<16>(warp, problem, rounded, state().queue[k], market.now.width);
  }
  team.sync();
}

struct StoredArgs {
  ListArgs list;
  i64 patience;  // in listings of a row, where a pause counts as at least `pause`; or 0 for no end
  i64 pause;
  i64 rounded_at;  // bytes into a problem's workspace
};

extern "C" __global__ void __launch_bounds__(512, 1) solve_by_lists(const __grid_constant__ StoredArgs stored) {
  const ListArgs& all = stored.list;
  const Args& args = all.args;
  const i64 index = blockIdx.x / int(all.team_blocks);
  Team team(all.team_blocks, all.mailboxes);
  char* workspace = all.workspace + index * all.workspace_stride;
  const Problem problem(team, args, index, reinterpret_cast<int*>(workspace));
  const int n = problem.rows.count, m = problem.cols.count;
  if (n == 0) {
    problem.clear_result(team);
    if (team.rank() == 0) problem.report_summary(OPTIMAL, 0, 0);
    return;
  }
  Arena arena{shared_memory() + GROUP_BYTES + ARRAYS_BYTES, args.shared_bytes - GROUP_BYTES - ARRAYS_BYTES,
              workspace + (4 * (args.rows + args.cols) + 15) / 16 * 16};
  share_arrays(Arrays(arena, n, m));
  Market market{team, n, m, Progress{}};
  float* rounded = reinterpret_cast<float*>(workspace + stored.rounded_at);
  if (ROUNDS_DOWN) round_down(team, problem, rounded);  // The first stage has a barrier.
  for (u32 listings = 0; advance(market, problem); relist_queue(market, problem, rounded)) {
    listings += max(market.now.queued, int(stored.pause));
    if (stored.patience == 0 || listings <= stored.patience) continue;
    if (team.rank() == 0) problem.report_summary(UNFINISHED);
    return;
  }
}
