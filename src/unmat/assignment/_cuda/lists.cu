// The candidate-list solver on stored costs, whole, in one launch. A team of blocks takes each
// problem; a team of one keeps as much of its state as fits in shared memory.
#include "assignment/_cuda/stages.cuh"

DEVICE void relist_queue(Market& market, const Problem& problem) {
  Team& team = market.team;
  // A warp reads a long row slowly, so whole blocks take the rows when there are few.
  const bool by_block = market.m >= 4 * team.block.size() && market.now.queued <= 4 * team.blocks;
  if (by_block) {
    for (int k = team.member; k < market.now.queued; k += team.blocks)
      state().relist<8>(team.block, problem, problem.row(state().queue[k]), state().queue[k], market.now.width);
  } else {
    Warp warp;
    for (int k = team.warp(); k < market.now.queued; k += team.warps())
      state().relist<16>(warp, problem, problem.row(state().queue[k]), state().queue[k], market.now.width);
  }
  team.sync();
}

struct StoredArgs {
  ListArgs list;
  i64 patience;  // in listings of a row, where a pause counts as at least `pause`; or 0 for no end
  i64 pause;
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
  for (u32 listings = 0; advance(market, problem); relist_queue(market, problem)) {
    listings += max(market.now.queued, int(stored.pause));
    if (stored.patience == 0 || listings <= stored.patience) continue;
    if (team.rank() == 0) problem.report_summary(UNFINISHED);
    return;
  }
}
