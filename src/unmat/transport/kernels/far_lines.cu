// Adds up weight times (other point - own point) along the lines of a tile whose own point is far from the
// origin, where two products would cancel. A warp takes a line, and leaves at once unless it is far.
#include "_core/kernels/groups.cuh"

struct FarLinesTask {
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

extern "C" __global__ void __launch_bounds__(128) sum_far_lines(const __grid_constant__ FarLinesTask task) {
  const i64 number = blockIdx.x * 4LL + threadIdx.x / 32, problem = number / task.lines, line = number % task.lines;
  const i64 place = problem * task.sums_stride + line;
  if (problem >= task.problems || !task.far[place]) return;
  const double* weights = task.tile + problem * task.lines * task.length + line * task.line_stride;
  const double* own = task.own + problem * task.points_stride + line * task.depth;
  const double* others = task.others + problem * task.points_stride;
  for (i64 d = 0; d < task.depth; ++d) {
    double sum = 0;
    for (int j : Warp().share(task.length)) sum += weights[j * task.entry_stride] * (others[j * task.depth + d] - own[d]);
    sum = Warp().sum(sum);
    if (lane() == 0) task.sums[place * task.depth + d] += sum;
  }
}
