// One of a sketched layer's two products on Hopper: x A, or if SECOND, that times B plus the bias.
// It is for products so small that starting and ending a kernel is much of their time. So it starts while the last
// kernel is still running. If that is the first product, which does not write B, the second already reads B then.
// A block takes GROUPS x COLUMN_TILES tiles of the result. With too few of those, a cluster shares out their depth.
// The last two warps start the copies, one for each operand.
#include "nn/kernels/staged.cuh"

struct FactorTask {
  TileMap x;
  TileMap factor;  // A's columns as rows, or B
  TileMap y;  // 16 rows at a time
  const Element* bias;  // or null
  i64 rows;
  i64 inputs;
  i64 outputs;
  i64 overlaps;  // whether it follows this file's first product
};

constexpr int WARPS = 4 * GROUPS, COLUMNS = 64 * COLUMN_TILES, QUADS = 8 * COLUMN_TILES;

struct Shared {
  Tile stages[STAGES][GROUPS + COLUMN_TILES];  // of x, then of the factor
#if CLUSTER > 1
  Quad sums[CLUSTER - 1][WARPS / CLUSTER][QUADS][32];  // from the other blocks, for the warps that total here
#endif
  Ring ring;
  Gate summed;
};

using Turn = TurnIn<Shared>;
using Depth = Part<64>;
using Sums = Product[COLUMN_TILES];

DEVICE Shared& shared() { return Turn::shared(); }

template <class Read>
DEVICE void fill_stages(Depth depth, Read read) {
  if (lane()) return;
  Turn turn;
#pragma unroll 1
  for (int step = 0; step < depth.steps; ++step, turn.advance()) turn.wait_for_room(), read(turn, depth.column(step));
}

DEVICE void read_x(const FactorTask& task, Depth depth, Rows rows, int first_tile) {
  fill_stages(depth, [&](Turn turn, int at) {
#pragma unroll
    for (int k = 0; k < GROUPS; ++k)
      start_reading(turn.tiles()[k], task.x, rows.top_of(first_tile + k), at, turn.filled(), rows.height());
  });
}

DEVICE void read_factor(const FactorTask& task, Depth depth, int column) {
  fill_stages(depth, [&](Turn turn, int at) {
#pragma unroll
    for (int k = 0; k < COLUMN_TILES; ++k) {
      const int across = column + 64 * k;
      start_reading(turn.tiles()[GROUPS + k], task.factor, SECOND ? at : across, SECOND ? across : at, turn.filled());
    }
  });
}

DEVICE void start_from_bias(const FactorTask& task, Sums& sums, int column) {
  const bool adds = SECOND && task.bias && rank() == 0;
  u32 pairs[QUADS];
#pragma unroll
  for (int piece = 0; piece < QUADS; ++piece) {
    const int at = column + 8 * piece;
    pairs[piece] = adds && at < task.outputs ? reinterpret_cast<const u32*>(task.bias + at)[lane() % 4] : 0;
  }
#pragma unroll
  for (int piece = 0; piece < QUADS; ++piece) start_from(pairs[piece], sums[piece / 8], piece % 8);
}

DEVICE void multiply(Sums& sums, Depth depth, int group) {
  Turn turn, last;
#pragma unroll 1
  for (int step = 0; step < depth.steps; ++step, last = turn, turn.advance()) {
    wait_for_end_of(turn.lap, turn.filled());
    begin_products();
#pragma unroll
    for (int k = 0; k < 4; ++k)
      start_tile_by_tiles<SECOND>(Element{}, sums, turn.tiles()[group], turn.tiles() + GROUPS, k);
    commit_products();
    wait_for_earlier_products();
    if (step && lane() == 0) arrive(last.spent());
  }
#pragma unroll
  for (Product& product : sums) finish_products(product);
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
    multiply_by_factor(const __grid_constant__ FactorTask task) {
  const Depth depth(task.inputs);
  const Rows rows{int(task.rows)};
  const u32 cluster = blockIdx.x / CLUSTER, across = (u32(task.outputs) - 1) / COLUMNS + 1;
  const int first_tile = cluster / across * GROUPS, column = cluster % across * COLUMNS;
  const int warp = uniform(threadIdx.x / 32), group = warp / 4;
  shared().ring.prepare(GROUPS + COLUMN_TILES, WARPS);
  if (threadIdx.x == 32 * WARPS) prefetch(task.x), prefetch(task.factor), prefetch(task.y);
#if CLUSTER > 1
  if (threadIdx.x == 32) expect(shared().summed, sizeof shared().sums);
  start_cluster();
#else
  __syncthreads();
#endif

  if (warp == WARPS) {
    if (!task.overlaps) wait_for_earlier_kernels();
    return read_factor(task, depth, column);
  }
  if (warp > WARPS) {
    // In this order, so that the second product starts only once its factor and bias are final.
    wait_for_earlier_kernels(), let_next_kernel_start();
    return read_x(task, depth, rows, first_tile);
  }
  Sums sums;
  if (SECOND && !task.overlaps) wait_for_earlier_kernels();
  start_from_bias(task, sums, column);
  wait_for_earlier_kernels(), let_next_kernel_start();
  multiply(sums, depth, group);
  if (!total_here(sums, warp)) return;
#pragma unroll
  for (int k = 0; k < COLUMN_TILES; ++k)  // The warp's rows of x are spent, and no other warp reads them.
    write_rows(sums[k], shared().stages[k][group], task.y, rows.top_of(first_tile + group), column + 64 * k, false);
  if (lane() == 0) wait_for_writes<0>();
}
