// Float64 costs straight from two sets of points, for short vectors or few of them. One launch then does
// what otherwise takes twenty, and a difference needs no centring.
#include "_runtime/ptx/common.cuh"

using Element = ELEMENT;

constexpr int SIDE = 32, THREADS = 256, ROWS_EACH = SIDE * SIDE / THREADS;
constexpr int SHARED_BYTES = 2 * SIDE * (SIDE + 1) * 8;

struct DirectArgs {
  const Element* x;  // contiguous [B, N, D]
  const Element* y;
  double* costs;
  i64 n;
  i64 m;
  i64 dimensions;
  i64 power;  // of the distance; or 0, for x . y
};

using Tile = double[SIDE][SIDE + 1];  // The extra column keeps a warp's reads in different banks.

// Takes `depth` coordinates of each point. An infinite one becomes NaN, or its costs would pass as forbidden.
DEVICE void load(Tile& tile, const Element* points, i64 count, i64 dimensions, int depth) {
  for (int k = threadIdx.x; k < SIDE * depth; k += THREADS) {
    const int point = k / depth, d = k % depth;
    const double coordinate = point < count ? widened(points[point * dimensions + d]) : 0;
    tile[point][d] = coordinate + 0 * coordinate;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) direct_costs(const __grid_constant__ DirectArgs args) {
  Tile &xs = *reinterpret_cast<Tile*>(shared_memory()), &ys = (&xs)[1];
  const u32 across = (args.m + SIDE - 1) / SIDE, down = (args.n + SIDE - 1) / SIDE;
  const i64 problem = blockIdx.x / across / down;
  const i64 top = blockIdx.x / across % down * SIDE, left = blockIdx.x % across * SIDE;
  const int column = threadIdx.x % SIDE, first_row = threadIdx.x / SIDE * ROWS_EACH;
  double sums[ROWS_EACH] = {};
  for (i64 start = 0; start < args.dimensions; start += SIDE) {
    const int depth = min(args.dimensions - start, i64(SIDE));
    if (start > 0) __syncthreads();
    load(xs, args.x + (problem * args.n + top) * args.dimensions + start, args.n - top, args.dimensions, depth);
    load(ys, args.y + (problem * args.m + left) * args.dimensions + start, args.m - left, args.dimensions, depth);
    __syncthreads();
    for (int d = 0; d < depth; ++d) {
#pragma unroll
      for (int k = 0; k < ROWS_EACH; ++k) {
        const double x = xs[first_row + k][d], y = ys[column][d];
        sums[k] += args.power ? (x - y) * (x - y) : x * y;
      }
    }
  }
#pragma unroll
  for (int k = 0; k < ROWS_EACH; ++k) {
    const i64 i = top + first_row + k, j = left + column;
    if (i < args.n && j < args.m)
      args.costs[(problem * args.n + i) * args.m + j] = args.power == 1 ? sqrt(sums[k]) : sums[k];
  }
}
