// y = (x A) B + bias on Hopper, for an inner width of up to 64. Memory is the ceiling: x is read once and y written
// once. A cluster takes 64 rows, and its blocks share out first the columns of x and then those of y. In between they
// add up x A through each other's shared memory, in a fixed order. A block with all the columns would need fewer rows
// to fill the GPU, and reading A and B again for each would cost more than x and y do.
// The last warp starts the copies, into one pipeline of stages that runs through both products.
#include "nn/_cuda/pipeline.cuh"

struct LowRankArgs {
  TensorMap x;
  TensorMap down;  // A's columns, as rows
  TensorMap up;
  TensorMap y;  // 16 rows at a time
  const Element* bias;  // or null
  i64 rows;
  i64 inputs;
  i64 outputs;
  i64 evict_first;  // whether x and y are too large to stay in L2
};

constexpr int WORKERS = 128 * GROUPS, UP_COLUMNS = 64 * GROUPS;
constexpr int OWN_QUADS = 8 / CLUSTER;  // of the 8 that a thread has of x A, those that each block totals

struct Shared {
  Tile stages[STAGES][GROUPS];  // pairs of x and A, or a tile of B for each warpgroup
  union {
    Quad sums[CLUSTER][OWN_QUADS][128];  // from each block
    Tile y[GROUPS][2];
  };
  Fragment inner[4][128];
  Element bias[STAGES][UP_COLUMNS];
  Pipeline pipeline;
  Mbarrier summed, totalled;
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
DEVICE Rows rows_of(const LowRankArgs& args) { return {int(args.rows)}; }
DEVICE int first_row(const LowRankArgs& args) { return rows_of(args).top_of(blockIdx.x / CLUSTER); }

using DownPart = Part<32 * GROUPS>;
using UpPart = Part<UP_COLUMNS>;
using State = PipelineState<Shared>;

DEVICE void read_down(const LowRankArgs& args, DownPart part, State& state) {
#pragma unroll 1
  for (int step = 0; step < part.steps; ++step, state.advance()) {
    state.wait_for_room();
#pragma unroll
    for (int k = 0; k < GROUPS; k += 2) {
      const int column = part.column(step) + 32 * k;
      tma_load(state.tiles()[k], args.x, first_row(args), column, state.full(), rows_of(args).height(),
                    args.evict_first);
      tma_load(state.tiles()[k + 1], args.down, 0, column, state.full());
    }
    mbarrier_arrive(state.full());  // in place of the bias
  }
}

DEVICE void read_up(const LowRankArgs& args, UpPart part, State& state) {
#pragma unroll 1
  for (int step = 0; step < part.steps; ++step, state.advance()) {
    state.wait_for_room();
    const int column = part.column(step), count = min(UP_COLUMNS, int(args.outputs) - column);
#pragma unroll
    for (int k = 0; k < GROUPS; ++k) tma_load(state.tiles()[k], args.up, 0, column + 64 * k, state.full());
    char* bias = reinterpret_cast<char*>(shared().bias[state.stage]);
    if (args.bias) tma_copy(bias, args.bias + column, 2 * count, state.full());
    else mbarrier_arrive(state.full());
  }
}

// One warpgroup keeps up with memory here.
DEVICE void multiply_down(DownPart part) {
  Accumulator sums[1] = {};
  State state;
#pragma unroll 1
  for (int step = 0; step < part.steps; ++step, state.advance()) {
    mbarrier_wait(state.phase, state.full());
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 2 * GROUPS; ++k)
      wgmma_ss<false>(Element{}, sums, state.tiles()[k / 4 * 2], state.tiles() + k / 4 * 2 + 1, k % 4);
    wgmma_commit();
    wgmma_wait_all(*sums);
    for (int group = 0; group < GROUPS; ++group) mbarrier_arrive(state.empty());
  }
#pragma unroll
  for (int quad = 0; quad < 8; ++quad)
    send<4>(quad / OWN_QUADS, &shared().sums[rank()][quad % OWN_QUADS][member()], sums->at + 4 * quad, shared().summed);
}

// Gives the block's totals to all. Two quads of a product make a fragment.
DEVICE void share_inner() {
  wait_for_cluster_at<WORKERS>(shared().summed);
#pragma unroll
  for (int at = 0; at < 128 * OWN_QUADS; at += WORKERS) {
    const int own = (at + threadIdx.x) / 128, quad = rank() * OWN_QUADS + own;
    if (own >= OWN_QUADS) break;
    Quad total = {};
#pragma unroll
    for (int block = 0; block < CLUSTER; ++block) {
      const Quad part = shared().sums[block][own][member()];
#pragma unroll
      for (int k = 0; k < 4; ++k) total.at[k] += part.at[k];
    }
    float pairs[2];
#pragma unroll
    for (int k = 0; k < 2; ++k)
      pairs[k] = __uint_as_float(rounded_pair(Element{}, total.at[2 * k], total.at[2 * k + 1]));
#pragma unroll
    for (int block = 0; block < CLUSTER; ++block)
      send<2>(block, shared().inner[quad / 2][member()].pairs + quad % 2 * 2, pairs, shared().totalled);
  }
}

DEVICE void multiply_up(const LowRankArgs& args, UpPart part, State state, int group) {
  wait_for_cluster_at<WORKERS>(shared().totalled);
  Fragment inner[4];
#pragma unroll
  for (int k = 0; k < 4; ++k) inner[k] = shared().inner[k][member()];
#pragma unroll 1
  for (int step = 0; step < part.steps; ++step, state.advance()) {
    mbarrier_wait(state.phase, state.full());
    const u32* bias = reinterpret_cast<const u32*>(shared().bias[state.stage] + 64 * group) + lane() % 4;
    Accumulator product[1];
#pragma unroll
    for (int piece = 0; piece < 8; ++piece) start_from(args.bias ? bias[4 * piece] : 0, *product, piece);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) wgmma_rs<true>(Element{}, product, inner[k], state.tiles() + group, k);
    wgmma_commit();
    wgmma_wait_all(*product);
    mbarrier_arrive(state.empty());
    if (lane() == 0) tma_store_wait<1>();
    __syncwarp();
    const int column = part.column(step) + 64 * group;
    write_rows(*product, shared().y[group][step % 2], args.y, first_row(args), column, args.evict_first);
  }
  if (lane() == 0) tma_store_wait<0>();
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(WORKERS + 32, GROUPS == 2 ? 2 : 1)
    low_rank_gemm_sm90(const __grid_constant__ LowRankArgs args) {
  const DownPart down(args.inputs);
  const UpPart up(args.outputs);
  const int group = uniform(threadIdx.x / 128);
  shared().pipeline.prepare(GROUPS + 1, WORKERS);
  if (threadIdx.x == 32)
    mbarrier_expect_bytes(shared().summed, sizeof shared().sums),
        mbarrier_expect_bytes(shared().totalled, sizeof shared().inner);
  if (threadIdx.x == WORKERS) prefetch_tensor_maps(args.x, args.down, args.up, args.y);
  start_cluster();

  State state;
  if (threadIdx.x == WORKERS) read_down(args, down, state), read_up(args, up, state);
  if (group == GROUPS) return;
  if (group == 0) multiply_down(down);
  share_inner();
  multiply_up(args, up, {down.steps % STAGES, down.steps / STAGES}, group);
}
