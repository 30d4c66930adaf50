// Turns a tile of dot products into squared distances, in place.
#include "_runtime/ptx/common.cuh"

struct DistanceArgs {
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

extern "C" __global__ void __launch_bounds__(256) finish_distances(const __grid_constant__ DistanceArgs args) {
  const i64 row = blockIdx.x / u32(args.blocks_per_row), first_col = u32(row) / u32(args.rows) * args.cols;
  const double* x = args.x + row * args.dimensions;
  const i64 step = args.blocks_per_row * blockDim.x;
  for (i64 j = blockIdx.x % u32(args.blocks_per_row) * blockDim.x + threadIdx.x; j < args.cols; j += step) {
    const double norms = args.x_norms[row] + args.y_norms[first_col + j];
    double distance = norms - 2 * args.tile[row * args.cols + j];
    if (distance < args.cancellation * norms) {
      const double* y = args.y + (first_col + j) * args.dimensions;
      distance = 0;
      for (i64 d = 0; d < args.dimensions; ++d) distance += (x[d] - y[d]) * (x[d] - y[d]);
    }
    args.tile[row * args.cols + j] = distance;
  }
}
