// Turns a tile of dot products into squared distances, in place.
#include "_runtime/portable.cuh"

struct DistanceTask {
  double* tile;     // [batch, rows, cols]
  const double* x;  // [batch, rows, dimensions]
  const double* y;  // [batch, cols, dimensions]
  const double* x_norms;  // squared
  const double* y_norms;
  i64 rows;
  i64 cols;
  i64 dimensions;
  i64 blocks_per_row;
  double cancellation;  // below this share of the norms, a distance is summed from its differences
};

extern "C" __global__ void __launch_bounds__(256) finish_distances(const __grid_constant__ DistanceTask task) {
  const i64 row = blockIdx.x / u32(task.blocks_per_row), first_col = u32(row) / u32(task.rows) * task.cols;
  const double* x = task.x + row * task.dimensions;
  const i64 step = task.blocks_per_row * blockDim.x;
  for (i64 j = blockIdx.x % u32(task.blocks_per_row) * blockDim.x + threadIdx.x; j < task.cols; j += step) {
    const double norms = task.x_norms[row] + task.y_norms[first_col + j];
    double distance = norms - 2 * task.tile[row * task.cols + j];
    if (distance < task.cancellation * norms) {
      const double* y = task.y + (first_col + j) * task.dimensions;
      distance = 0;
      for (i64 d = 0; d < task.dimensions; ++d) distance += (x[d] - y[d]) * (x[d] - y[d]);
    }
    task.tile[row * task.cols + j] = distance;
  }
}
