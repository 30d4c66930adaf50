// For each query and each group of rows, an upper bound on the best merit in the group. No score is written.
// A group is one strip, and the digits come through L1.
#include "lattice/_cuda/group_bounds.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) bound_groups(const __grid_constant__ BoundGroupsArgs args) {
  Sweep sweep = {args.sweep};
  sweep.start();
  BatchTerms::shared().fill(sweep);
  __syncthreads();
#pragma unroll 1
  for (; sweep.has_group(); sweep.group += sweep.stride) {
    const i64 row = sweep.top() + lane(), rows = args.sweep.matrix.rows;
    const StoredRow stored[2] = {{args.merits, row, rows}, {args.merits, row + 32, ROW_TILES > 2 ? rows : 0}};
    Sums sums = BatchTerms::shared().start();
    sweep.add_group(sums);
    GroupBounds bounds;
#pragma unroll
    for (int down = 0; down < ROW_TILES; ++down)
      bounds.include(sums, down, RowTerms::of(args.merits, stored[down / 2]), down % 2 * 16);
    bounds.write(args, sweep);
  }
}
