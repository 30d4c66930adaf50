// What the sketched layer's kernels share: stages that TMA fills and wgmma empties, and the epilogue's stores.
#include "_core/_cuda/groups.cuh"
#include "_core/_cuda/rows.cuh"
#include "_runtime/ptx/cluster.cuh"
#include "_runtime/ptx/pdl.cuh"
#include "_runtime/ptx/wgmma_tiles.cuh"

using Element = ELEMENT;
using Quad = Run<float, 4>;

DEVICE int member() { return threadIdx.x % 128; }
DEVICE int rank() { return blockIdx.x % CLUSTER; }

// Reading past the last row is slow, so a tile is no higher than the matrix, and the last one overlaps its neighbour.
// A row's sums are taken in the same order in any tile, so both write the same bits there.
struct Rows {
  int count;
  DEVICE int height() const { return min(count, 64); }
  DEVICE int top_of(int tile) const { return min(64 * tile, count - height()); }
};

// A cluster's blocks take turns along some columns, so many to a step.
template <int COLUMNS>
struct Part {
  int steps;
  DEVICE explicit Part(int columns) : steps(((columns - 1) / COLUMNS + CLUSTER - rank()) / CLUSTER) {}
  DEVICE int column(int step) const { return (step * CLUSTER + rank()) * COLUMNS; }
};

struct Pipeline {
  Mbarrier full[STAGES], empty[STAGES];
  DEVICE void prepare(int copies, int spenders) {
    if (threadIdx.x < STAGES) mbarrier_init(full[threadIdx.x], copies), mbarrier_init(empty[threadIdx.x], spenders);
  }
};

// A place in the pipeline of a block's shared memory.
template <class Shared>
struct PipelineState {
  int stage = 0, phase = 0;
  static DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
  DEVICE void advance() { if (++stage == STAGES) stage = 0, ++phase; }
  DEVICE Tile* tiles() const { return shared().stages[stage]; }
  DEVICE Mbarrier& full() const { return shared().pipeline.full[stage]; }
  DEVICE Mbarrier& empty() const { return shared().pipeline.empty[stage]; }
  DEVICE void wait_for_room() const { if (phase) mbarrier_wait(phase - 1, empty()); }
};

// Sets the sums of a piece of 8 columns to the bias, of which a thread needs a pair.
DEVICE void start_from(u32 pair, Accumulator& product, int piece) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const unsigned short bits = pair >> k % 2 * 16;
    keep_in_register(product.at[4 * piece + k] = widened(Element{bits}));
  }
}

// Each warp writes its own 16 rows, by way of their place in a tile.
DEVICE void write_rows(const Accumulator& product, Tile& tile, const TensorMap& y, int row, int column,
                       bool evict_first) {
  const int top = member() / 32 * 16;
#pragma unroll
  for (int k = 0; k < 16; ++k)
    reinterpret_cast<u32*>(tile.bytes + Tile::place_of(top + lane() / 4, k / 2) + k % 2 * 1024)[lane() % 4] =
        rounded_pair(Element{}, product.at[2 * k], product.at[2 * k + 1]);
  fence_proxy_async();
  __syncwarp();
  if (lane() == 0) tma_store(tile.bytes + 128 * top, y, row + top, column, evict_first);
}
