// One of a sketched layer's two products on Hopper: x A, or if SECOND, that times B plus the bias.
// It is for products so small that starting and ending a kernel is much of their time. So it starts while the last
// kernel is still running. The first product does not write B, so the second already reads B then.
// A block takes GROUPS x COLUMN_TILES tiles of the result. With too few of those, a cluster shares out their depth.
// The last two warps start the copies, one for each operand.
#include "nn/_cuda/pipeline.cuh"

struct GemmArgs {
  TensorMap x;
  TensorMap factor;  // A's columns as rows, or B
  TensorMap y;  // 16 rows at a time
  const Element* bias;  // or null
  i64 rows;
  i64 inputs;
  i64 outputs;
};

constexpr int WARPS = 4 * GROUPS, COLUMNS = 64 * COLUMN_TILES, QUADS = 8 * COLUMN_TILES;

struct Shared {
  Tile stages[STAGES][GROUPS + COLUMN_TILES];  // of x, then of the factor
#if CLUSTER > 1
  Quad sums[CLUSTER - 1][WARPS / CLUSTER][QUADS][32];  // from the other blocks, for the warps that total here
#endif
  Pipeline pipeline;
  Mbarrier summed;
};

using State = PipelineState<Shared>;
using Depth = Part<64>;
using Sums = Accumulator[COLUMN_TILES];

DEVICE Shared& shared() { return State::shared(); }

template <class Read>
DEVICE void fill_stages(Depth depth, Read read) {
  if (lane()) return;
  State state;
#pragma unroll 1
  for (int step = 0; step < depth.steps; ++step, state.advance())
    state.wait_for_room(), read(state, depth.column(step));
}

DEVICE void read_x(const GemmArgs& args, Depth depth, Rows rows, int first_tile) {
  fill_stages(depth, [&](State state, int at) {
#pragma unroll
    for (int k = 0; k < GROUPS; ++k)
      tma_load(state.tiles()[k], args.x, rows.top_of(first_tile + k), at, state.full(), rows.height());
  });
}

DEVICE void read_factor(const GemmArgs& args, Depth depth, int column) {
  fill_stages(depth, [&](State state, int at) {
#pragma unroll
    for (int k = 0; k < COLUMN_TILES; ++k) {
      const int across = column + 64 * k;
      tma_load(state.tiles()[GROUPS + k], args.factor, SECOND ? at : across, SECOND ? across : at, state.full());
    }
  });
}

DEVICE void start_from_bias(const GemmArgs& args, Sums& sums, int column) {
  const bool adds = SECOND && args.bias && rank() == 0;
  u32 pairs[QUADS];
#pragma unroll
  for (int piece = 0; piece < QUADS; ++piece) {
    const int at = column + 8 * piece;
    pairs[piece] = adds && at < args.outputs ? reinterpret_cast<const u32*>(args.bias + at)[lane() % 4] : 0;
  }
#pragma unroll
  for (int piece = 0; piece < QUADS; ++piece) start_from(pairs[piece], sums[piece / 8], piece % 8);
}

DEVICE void multiply(Sums& sums, Depth depth, int group) {
  State state, last;
#pragma unroll 1
  for (int step = 0; step < depth.steps; ++step, last = state, state.advance()) {
    mbarrier_wait(state.phase, state.full());
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k)
      wgmma_ss<SECOND>(Element{}, sums, state.tiles()[group], state.tiles() + GROUPS, k);
    wgmma_commit();
    wgmma_wait_previous();
    if (step && lane() == 0) mbarrier_arrive(last.empty());
  }
#pragma unroll
  for (Accumulator& product : sums) wgmma_wait_all(product);
}

// Each warp's rows are totalled in one of the blocks, always in the blocks' order. Says whether that is this one.
DEVICE bool total_here(Sums& sums, int warp) {
#if CLUSTER > 1
  const int owner = warp % CLUSTER;
  const auto part_from = [&](int block, int quad) -> Quad& {
    return shared().sums[block - (block > owner)][warp / CLUSTER][quad][lane()];
  };
  if (owner != rank()) {
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad)
      send<4>(owner, &part_from(rank(), quad), sums[quad / 8].at + quad % 8 * 4, shared().summed);
    return false;
  }
  wait_for_cluster_at<32>(shared().summed);
#pragma unroll
  for (int quad = 0; quad < QUADS; ++quad) {
    float* own = sums[quad / 8].at + quad % 8 * 4;
    Quad total = {};
#pragma unroll
    for (int block = 0; block < CLUSTER; ++block) {
      const Quad part = block == owner ? Quad{own[0], own[1], own[2], own[3]} : part_from(block, quad);
#pragma unroll
      for (int k = 0; k < 4; ++k) total.at[k] += part.at[k];
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) own[k] = total.at[k];
  }
#endif
  return true;
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(32 * WARPS + 64, 1)
    gemm_sm90(const __grid_constant__ GemmArgs args) {
  const Depth depth(args.inputs);
  const Rows rows{int(args.rows)};
  const u32 cluster = blockIdx.x / CLUSTER, across = (u32(args.outputs) - 1) / COLUMNS + 1;
  const int first_tile = cluster / across * GROUPS, column = cluster % across * COLUMNS;
  const int warp = uniform(threadIdx.x / 32), group = warp / 4;
  shared().pipeline.prepare(GROUPS + COLUMN_TILES, WARPS);
  if (threadIdx.x == 32 * WARPS) prefetch_tensor_maps(args.x, args.factor, args.y);
#if CLUSTER > 1
  if (threadIdx.x == 32) mbarrier_expect_bytes(shared().summed, sizeof shared().sums);
  start_cluster();
#else
  __syncthreads();
#endif

  if (warp == WARPS) {
    if (!SECOND) pdl_wait();
    return read_factor(args, depth, column);
  }
  if (warp > WARPS) {
    // In this order, so that the second product starts only once its factor and bias are final.
    pdl_wait(), pdl_launch_dependents();
    return read_x(args, depth, rows, first_tile);
  }
  Sums sums;
  start_from_bias(args, sums, column);
  pdl_wait(), pdl_launch_dependents();
  multiply(sums, depth, group);
  if (!total_here(sums, warp)) return;
#pragma unroll
  for (int k = 0; k < COLUMN_TILES; ++k)  // The warp's rows of x are spent, and no other warp reads them.
    write_rows(sums[k], shared().stages[k][group], args.y, rows.top_of(first_tile + group), column + 64 * k, false);
  if (lane() == 0) tma_store_wait<0>();
}
