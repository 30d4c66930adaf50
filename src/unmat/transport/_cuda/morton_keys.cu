// Numbers points along a Z-order curve, so that sorting them puts neighbours together.
#include "_runtime/ptx/common.cuh"

struct MortonArgs {
  const float* points;  // contiguous [B, N, D]
  const double* weights;  // [B, N], or null. A point of weight 0 goes last.
  const float* lows;  // [B, D]
  const float* highs;
  i64* keys;
  i64 count;  // of all the problems' points
  i64 lines;
  i64 depth;
};

extern "C" __global__ void __launch_bounds__(256) morton_keys(const __grid_constant__ MortonArgs args) {
  const i64 point = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (point >= args.count) return;
  const int depth = args.depth, bits = min(60 / depth, 22);
  const float *lows = args.lows + point / args.lines * depth, *highs = args.highs + point / args.lines * depth;
  float side = 0;
  for (int d = 0; d < depth; ++d) side = fmaxf(side, highs[d] - lows[d]);
  i64 key = 0;
  for (int d = 0; d < depth; ++d) {
    const float share = fminf(fmaxf((args.points[point * depth + d] - lows[d]) / side, 0), 1);
    const i64 cell = share * ((1 << bits) - 1);
    for (int bit = 0; bit < bits; ++bit) key |= (cell >> bit & 1) << (bit * depth + d);
  }
  args.keys[point] = args.weights && args.weights[point] == 0 ? 1LL << 60 : key;
}
