// The exact integer products of many rows with a few tiles of queries. A warp takes a group of rows at a time, decodes
// each block of them once, straight into the Tensor Cores, and has their sums in registers for the kernel to finish.
// A thread block keeps to one batch of COLUMN_TILES tiles, whose digits then stay in L1.
#include "lattice/_cuda/banked_codebook.cuh"
#include "lattice/_cuda/queries.cuh"

constexpr int WARPS = THREADS / 32, GROUP_ROWS = 16 * ROW_TILES;

struct RowTilesArgs {
  const u8* codes;
  i64 rows;
  i64 blocks;  // of a row
  i64 first_row;
  i64 groups;  // from that row on. Past the matrix's end they repeat its last row.
  i64 batches;
  i64 splits;  // thread blocks to a batch
  i64 lead;  // bytes of its next group that a warp asks L2 for
};

// Lane l has rows 16 r + l / 4 and that + 8 of its group, with query l % 4 of each tile: the low digit, then the high.
struct Sums { int at[ROW_TILES][COLUMN_TILES][2][2]; };

struct RowTiles {
  const RowTilesArgs& args;
  const QueriesArgs& queries;
  const u32 batch = blockIdx.x % u32(args.batches), stride = WARPS * args.splits;
  const u32 row_bytes = args.blocks * BITS, steps = queries.steps;
  u32 group = blockIdx.x / u32(args.batches) * WARPS + __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  Piece coming[2 * ROW_TILES];

  DEVICE bool has_group() const { return group < args.groups; }
  DEVICE i64 top() const { return args.first_row + i64(group) * GROUP_ROWS; }
  DEVICE u32 query(int tile) const { return TILE_QUERIES * (batch * COLUMN_TILES + tile) + lane() % 4; }

  // Past a row's end it repeats the last piece, whose digits are zeros.
  DEVICE void read(u32 of_group, u32 step) {
    const i64 first = min(args.first_row + i64(of_group) * GROUP_ROWS, args.rows - 1);
    const u32 last = min(args.rows - 1 - first, i64(GROUP_ROWS));
    const u8* codes = args.codes + first * row_bytes;
    const u32 place = min(u32(sizeof(Piece)) * (4 * step + lane() % 4), row_bytes - u32(sizeof(Piece)));
#pragma unroll
    for (u32 k = 0; k < 2 * ROW_TILES; ++k) coming[k].read(codes + (min(8 * k + lane() / 4, last) * row_bytes + place));
  }

  DEVICE void prefetch(u32 of_group) const {
    const i64 first = args.first_row + i64(of_group) * GROUP_ROWS;
    if (lane() == 0 && args.lead && of_group < args.groups && first + GROUP_ROWS <= args.rows)
      prefetch_l2(args.codes + first * row_bytes, args.lead);
  }

  // Nothing that runs meanwhile writes the codes, so their reads need not wait for the queries.
  DEVICE void start() {
    const Codewords codewords;
    pdl_launch_dependents();
    prefetch(group), read(group, 0);
    codewords.share();
    __syncthreads();
    pdl_wait();
  }

  DEVICE void add_step(Sums& sums, const Piece (&pieces)[2 * ROW_TILES], const StepDigits* digits) const {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      Octet weights[2][2 * ROW_TILES];
#pragma unroll
      for (int k = 0; k < 4 * ROW_TILES; ++k) weights[k % 2][k / 2] = pieces[k / 2].weights(2 * pair + k % 2);
#pragma unroll
      for (int tile = 0; tile < COLUMN_TILES; ++tile) {
        const Pair columns = digits[tile * steps].of[pair][lane()];
#pragma unroll
        for (int block = 0; block < 2; ++block)
#pragma unroll
          for (int down = 0; down < ROW_TILES; ++down)
            mma_int8(reinterpret_cast<int(&)[4]>(sums.at[down][tile]), weights[block][2 * down],
                     weights[block][2 * down + 1], columns.at[block]);
      }
    }
  }

  DEVICE void add_group(Sums& sums) {
    const StepDigits* digits = queries.digits + batch * COLUMN_TILES * steps;
    prefetch(group + stride);
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
      Piece pieces[2 * ROW_TILES];
#pragma unroll
      for (int k = 0; k < 2 * ROW_TILES; ++k) pieces[k] = coming[k];
      const bool is_last = step + 1 == steps;
      read(is_last && group + stride < args.groups ? group + stride : group, is_last ? 0 : step + 1);
      add_step(sums, pieces, digits + step);
    }
  }
};
