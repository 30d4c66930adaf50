// Adds up weight times (other point - own point) along the lines of a tile whose own point is far from the
// origin, where two products would cancel. A warp takes a line, and leaves at once unless it is far.
#include "_core/_cuda/groups.cuh"

struct FarLinesArgs {
  const double* tile;  // [B, lines, length]
  i64 line_stride;
  i64 entry_stride;
  const double* own;  // [B, lines, depth]
  const double* others;  // [B, length, depth]
  i64 points_stride;  // between two problems' points, for both
  const u8* far;  // [B, lines]
  double* sums;  // [B, lines, depth]
  i64 sums_stride;  // between two problems' lines, for both
  i64 problems;
  i64 lines;
  i64 length;
  i64 depth;
};

extern "C" __global__ void __launch_bounds__(128) sum_far_lines(const __grid_constant__ FarLinesArgs args) {
  const i64 number = blockIdx.x * 4LL + threadIdx.x / 32, problem = number / args.lines, line = number % args.lines;
  const i64 place = problem * args.sums_stride + line;
  if (problem >= args.problems || !args.far[place]) return;
  const double* weights = args.tile + problem * args.lines * args.length + line * args.line_stride;
  const double* own = args.own + problem * args.points_stride + line * args.depth;
  const double* others = args.others + problem * args.points_stride;
  for (i64 d = 0; d < args.depth; ++d) {
    double sum = 0;
    for (int j : Warp().share(args.length))
      sum += weights[j * args.entry_stride] * (others[j * args.depth + d] - own[d]);
    sum = Warp().sum(sum);
    if (lane() == 0) args.sums[place * args.depth + d] += sum;
  }
}
