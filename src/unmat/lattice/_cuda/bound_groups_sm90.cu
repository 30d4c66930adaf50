// bound_groups.cu for many queries on Hopper. A batch's digits stay in shared memory, where wgmma reads them once for
// four warps. A warp's group is several strips of 16 rows. The warps of a warpgroup have equally many groups, since
// those come in fours. While one warpgroup waits for its products, the others decode.
#include "_runtime/ptx/wgmma_int8.cuh"
#include "lattice/_cuda/group_bounds.cuh"

constexpr int STEP_BYTES = 8 * COLUMN_TILES * 128;

// A column's step is a row of a swizzled tile, whose 32 bytes for each block are in the order of wgmma_int8.cuh.
DEVICE void share_digits(const Sweep& sweep) {
  const u32 steps = sweep.reader.steps;
#pragma unroll 2
  for (u32 at = threadIdx.x / 32; at < 2 * COLUMN_TILES * steps; at += WARPS) {
    const u32 pair = at % 2, tile = at / 2 % COLUMN_TILES, step = at / (2 * COLUMN_TILES);
    const Pair digits = sweep.digits()[tile * steps + step].of[pair][lane()];
    char* first = shared_memory() + DIGITS_AT + step * STEP_BYTES + 4 * (lane() % 4);
#pragma unroll
    for (int k = 0; k < 4; ++k)
      *reinterpret_cast<u32*>(first + Tile::place_of(8 * tile + lane() / 4, 4 * pair + k)) =
          k % 2 ? digits.at[k / 2].second : digits.at[k / 2].first;
  }
  fence_proxy_async();
}

DEVICE void add_step(int (&sums)[4 * COLUMN_TILES], const Piece* pieces, u32 step) {
  Octet weights[PIECE][2];
#pragma unroll
  for (int k = 0; k < 2 * PIECE; ++k) {
    Octet& bytes = weights[k / 2][k % 2] = pieces[k % 2].weights(k / 2);
    keep_in_register(reinterpret_cast<int&>(bytes.first)), keep_in_register(reinterpret_cast<int&>(bytes.second));
  }
  const char* digits = shared_memory() + DIGITS_AT + step * STEP_BYTES;
  wgmma_fence();
#pragma unroll
  for (int block = 0; block < PIECE; ++block) wgmma_int8(sums, weights[block][0], weights[block][1], digits, block);
  wgmma_commit();
  wgmma_wait_all(sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    bound_groups_sm90(const __grid_constant__ BoundGroupsArgs args) {
  Sweep sweep = {args.sweep};
  sweep.start();
  BatchTerms::shared().fill(sweep);
  share_digits(sweep);
  __syncthreads();
#pragma unroll 1
  for (; sweep.has_group(); sweep.group += sweep.stride) {
    GroupBounds bounds;
#pragma unroll 1
    for (int first = 0; first < GROUP_ROWS; first += STRIP_ROWS) {
      const i64 top = sweep.top() + first, next = first + STRIP_ROWS < GROUP_ROWS ? top + STRIP_ROWS : sweep.next_top();
      const StoredRow stored(args.merits, top + lane() % 16, args.sweep.matrix.rows);
      Sums sums = BatchTerms::shared().start();
      sweep.reader.for_each_step(top, next, [&](const Piece* pieces, u32 step) {
        add_step(reinterpret_cast<int(&)[4 * COLUMN_TILES]>(sums), pieces, step);
      });
      bounds.include(sums, 0, RowTerms::of(args.merits, stored), 0);
    }
    bounds.write(args, sweep);
  }
}
