// y = (x A) B + bias on Hopper, for an inner width of up to 64. Memory is the ceiling: x is read once and y written
// once. A cluster takes 64 rows, and its blocks share out first the columns of x and then those of y. In between they
// add up x A through each other's shared memory, in a fixed order. A block with all the columns would need fewer rows
// to fill the GPU, and reading A and B again for each would cost more than x and y do.
// The last warp starts the copies, into one ring of stages that runs through both products.
#include "nn/kernels/staged.cuh"

struct LowRankTask {
  TileMap x;
  TileMap down;  // A's columns, as rows
  TileMap up;
  TileMap y;  // 16 rows at a time
  const Element* bias;  // or null
  i64 rows;
  i64 inputs;
  i64 outputs;
  i64 passing;  // whether x and y are too large to stay in L2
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
  Ring ring;
  Gate summed, totalled;
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
DEVICE Rows rows_of(const LowRankTask& task) { return {int(task.rows)}; }
DEVICE int first_row(const LowRankTask& task) { return rows_of(task).top_of(blockIdx.x / CLUSTER); }

using DownPart = Part<32 * GROUPS>;
using UpPart = Part<UP_COLUMNS>;
using Turn = TurnIn<Shared>;

DEVICE void read_down(const LowRankTask& task, DownPart part, Turn& turn) {
#pragma unroll 1
  for (int step = 0; step < part.steps; ++step, turn.advance()) {
    turn.wait_for_room();
#pragma unroll
    for (int k = 0; k < GROUPS; k += 2) {
      const int column = part.column(step) + 32 * k;
      start_reading(turn.tiles()[k], task.x, first_row(task), column, turn.filled(), rows_of(task).height(),
                    task.passing);
      start_reading(turn.tiles()[k + 1], task.down, 0, column, turn.filled());
    }
    arrive(turn.filled());  // in place of the bias
  }
}

DEVICE void read_up(const LowRankTask& task, UpPart part, Turn& turn) {
#pragma unroll 1
  for (int step = 0; step < part.steps; ++step, turn.advance()) {
    turn.wait_for_room();
    const int column = part.column(step), count = min(UP_COLUMNS, int(task.outputs) - column);
#pragma unroll
    for (int k = 0; k < GROUPS; ++k) start_reading(turn.tiles()[k], task.up, 0, column + 64 * k, turn.filled());
    char* bias = reinterpret_cast<char*>(shared().bias[turn.stage]);
    if (task.bias) start_copy(bias, task.bias + column, 2 * count, turn.filled());
    else arrive(turn.filled());
  }
}

// One warpgroup keeps up with memory here.
DEVICE void multiply_down(DownPart part) {
  Product sums[1] = {};
  Turn turn;
#pragma unroll 1
  for (int step = 0; step < part.steps; ++step, turn.advance()) {
    wait_for_end_of(turn.lap, turn.filled());
    begin_products();
#pragma unroll
    for (int k = 0; k < 2 * GROUPS; ++k)
      start_tile_by_tiles<false>(Element{}, sums, turn.tiles()[k / 4 * 2], turn.tiles() + k / 4 * 2 + 1, k % 4);
    commit_products();
    finish_products(*sums);
    for (int group = 0; group < GROUPS; ++group) arrive(turn.spent());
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

DEVICE void multiply_up(const LowRankTask& task, UpPart part, Turn turn, int group) {
  wait_for_cluster_at<WORKERS>(shared().totalled);
  Fragment inner[4];
#pragma unroll
  for (int k = 0; k < 4; ++k) inner[k] = shared().inner[k][member()];
#pragma unroll 1
  for (int step = 0; step < part.steps; ++step, turn.advance()) {
    wait_for_end_of(turn.lap, turn.filled());
    const u32* bias = reinterpret_cast<const u32*>(shared().bias[turn.stage] + 64 * group) + lane() % 4;
    Product product[1];
#pragma unroll
    for (int piece = 0; piece < 8; ++piece) start_from(task.bias ? bias[4 * piece] : 0, *product, piece);
    begin_products();
#pragma unroll
    for (int k = 0; k < 4; ++k) start_fragment_by_tiles<true>(Element{}, product, inner[k], turn.tiles() + group, k);
    commit_products();
    finish_products(*product);
    arrive(turn.spent());
    if (lane() == 0) wait_for_writes<1>();
    __syncwarp();
    const int column = part.column(step) + 64 * group;
    write_rows(*product, shared().y[group][step % 2], task.y, first_row(task), column, task.passing);
  }
  if (lane() == 0) wait_for_writes<0>();
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(WORKERS + 32, GROUPS == 2 ? 2 : 1)
    multiply_low_rank(const __grid_constant__ LowRankTask task) {
  const DownPart down(task.inputs);
  const UpPart up(task.outputs);
  const int group = uniform(threadIdx.x / 128);
  shared().ring.prepare(GROUPS + 1, WORKERS);
  if (threadIdx.x == 32)
    expect(shared().summed, sizeof shared().sums), expect(shared().totalled, sizeof shared().inner);
  if (threadIdx.x == WORKERS) prefetch(task.x), prefetch(task.down), prefetch(task.up), prefetch(task.y);
  start_cluster();

  Turn turn;
  if (threadIdx.x == WORKERS) read_down(task, down, turn), read_up(task, up, turn);
  if (group == GROUPS) return;
  if (group == 0) multiply_down(down);
  share_inner();
  multiply_up(task, up, {down.steps % STAGES, down.steps / STAGES}, group);
}
