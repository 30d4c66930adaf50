// How a kernel's warps share out all the groups of rows. A thread block keeps to one batch of COLUMN_TILES tiles of
// queries, whose digits then stay on the chip. Blocks of different batches read the same rows at about the same time.
#include "lattice/_cuda/row_tiles.cuh"

struct SweepArgs {
  CodesArgs matrix;
  QueriesArgs source;
  i64 batches;
  i64 splits;  // thread blocks to a batch
};

struct Sweep {
  const SweepArgs& args;
  StripReader reader = {args.matrix, u32(args.source.steps)};
  const u32 batch = blockIdx.x % u32(args.batches), stride = WARPS * args.splits;
  u32 group = blockIdx.x / u32(args.batches) * WARPS + __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);

  DEVICE bool has_group() const { return group < args.matrix.groups; }
  DEVICE i64 top_of(u32 other) const { return args.matrix.first_row + i64(other) * GROUP_ROWS; }
  DEVICE i64 top() const { return top_of(group); }
  DEVICE i64 next_top() const { return top_of(group + stride < args.matrix.groups ? group + stride : group); }
  DEVICE u32 first_query() const { return TILE_QUERIES * COLUMN_TILES * batch; }
  DEVICE const StepDigits* digits() const { return args.source.digits + batch * COLUMN_TILES * reader.steps; }

  // Nothing that runs meanwhile writes the codes, so their reads need not wait for the queries.
  DEVICE void start() {
    const Codewords codewords;
    pdl_launch_dependents();
    reader.read(top(), 0);
    codewords.share();
    __syncthreads();
    pdl_wait();
  }

  // For a group that is one strip.
  DEVICE void add_group(Sums& sums) { reader.add_strip(sums, top(), next_top(), digits()); }
};
