// Five more levels after those of hadamard_low.cu, whose partners lie too far apart for shared memory.
#include "_core/_cuda/butterflies.cuh"

struct HighLevelsArgs {
  const SOURCE* source;  // may be the target
  TARGET* target;
  i64 first_level;
};

extern "C" __global__ void __launch_bounds__(256) hadamard_high_levels(const __grid_constant__ HighLevelsArgs args) {
  const i64 thread = i64(blockIdx.x) * 256 + threadIdx.x, stride = i64(1) << args.first_level;
  const i64 first = (thread & -stride) * 32 + (thread & stride - 1);
  Butterflies<SOURCE> own;
#pragma unroll
  for (int k = 0; k < 32; ++k) own.at[k] = args.source[first + k * stride];
  own.all_levels();
#pragma unroll
  for (int k = 0; k < 32; ++k) round_to(args.target[first + k * stride], own.at[k]);
}
