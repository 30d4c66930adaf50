// nearest_point, a thread to a block.
#include "lattice/_nested/_cuda/nearest.cuh"

using Source = Run<ELEMENT, DIMENSION>;
using Target = Run<RealOf<ELEMENT>, DIMENSION>;

struct NearestArgs {
  const Source* x;
  Target* points;
  i64 total;
};

extern "C" __global__ void __launch_bounds__(128) nearest_points(const __grid_constant__ NearestArgs args) {
  const i64 block = blockIdx.x * 128LL + threadIdx.x;
  if (block >= args.total) return;
  const Point x = point_of(args.x[block]), point = nearest(x, 1);
  Target target;
#pragma unroll
  for (int k = 0; k < DIMENSION; ++k) target.at[k] = point.at[k] + 0 * largest_of(x);  // NaN, unless x is finite
  args.points[block] = target;
}
