// Deals pairs of token and expert into batches of one expert each, by a counting sort in one block.
// Their order within an expert varies from run to run, but no product depends on it.
#include "_core/_cuda/groups.cuh"

struct SortArgs {
  const i64* chosen;
  i64* owners;
  int* places;
  int* used_batches;
  i64 pairs;
  i64 experts;
  i64 batches;  // at most
  i64 per_batch;
};

extern "C" __global__ void __launch_bounds__(1024) sort_by_expert(const __grid_constant__ SortArgs args) {
  Block block;
  u32* next = reinterpret_cast<u32*>(shared_memory());  // an expert's count, and then its next free vector
  const u32 experts = args.experts, per_batch = args.per_batch;
  const auto expert_of = [&](int pair) { return min(u32(args.chosen[pair]), experts - 1); };
  for (int expert : block.share(experts)) next[expert] = 0;
  for (int vector : block.share(args.batches * per_batch)) args.places[vector] = -1;
  block.sync();
  for (int pair : block.share(args.pairs)) atomicAdd(next + expert_of(pair), 1u);
  block.sync();
  if (block.warp() == 0) {
    u32 used = 0;
    for (u32 expert = lane(); expert - lane() < experts; expert += 32) {
      const u32 own = expert < experts ? (next[expert] + per_batch - 1) / per_batch : 0;
      u32 through = own;
      for (int distance = 1; distance < 32; distance *= 2) {
        const u32 earlier = __shfl_up_sync(ALL_LANES, through, distance);
        through += lane() >= distance ? earlier : 0;
      }
      if (expert < experts) next[expert] = (used + through - own) * per_batch;
      used += __shfl_sync(ALL_LANES, through, 31);
    }
    if (lane() == 0) *args.used_batches = used;
  }
  block.sync();
  for (int pair : block.share(args.pairs)) {
    const u32 expert = expert_of(pair), vector = atomicAdd(next + expert, 1u);
    args.places[vector] = pair;
    if (vector % per_batch == 0) args.owners[vector / per_batch] = expert;
  }
}
