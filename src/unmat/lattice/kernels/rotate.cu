// Rotates vectors, or rotates them back, a warp to a segment.
#include "lattice/kernels/rotation.cuh"

using Source = SOURCE;
using Target = TARGET;

struct RotateTask {
  RotationTask rotation;
  Source* source;
  Target* target;
  const float* divisors;  // one for each vector, or null
  i64 vectors;
  i64 source_stride;
};

extern "C" __global__ void __launch_bounds__(128) rotate_vectors(const __grid_constant__ RotateTask task) {
  const RotationTask& rotation = task.rotation;
  const i64 segments = (rotation.width - 1) / SEGMENT + 1, item = blockIdx.x * 4LL + threadIdx.x / 32;
  const i64 vector = item / segments, first = item % segments * SEGMENT + 8 * lane();
  if (vector >= task.vectors) return;
  const i64 taken = BACK ? rotation.width : rotation.features, given = BACK ? rotation.features : rotation.width;

  const Row<Source> source = {task.source + vector * task.source_stride, taken};
  Eight<Source> stored[4];
#pragma unroll
  for (int run = 0; run < 4; ++run) stored[run] = read_block(source, first + RUN * run);
  const float factor = !task.divisors ? 1 : task.divisors[vector] > 0 ? 1 / task.divisors[vector] : 0;

  RealOf<Source> blocks[4][8];
#pragma unroll
  for (int k = 0; k < 32; ++k) blocks[k / 8][k % 8] = stored[k / 8][k % 8] * factor;
  if (rotation.mixes) {
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      if (!BACK) flip_signs(blocks[run], rotation, first + RUN * run);
      mix_run(blocks[run], rotation, first + RUN * run);
    }
#pragma unroll
    for (int k = 0; k < 8; ++k)
      mix_across_runs(blocks[0][k], blocks[1][k], blocks[2][k], blocks[3][k], segment_length(rotation, first));
  }

  const Row<Target> target = {task.target + vector * given, given};
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    const i64 place = first + RUN * run;
    if (BACK && rotation.mixes) flip_signs(blocks[run], rotation, place);
    if (place < given) target.write<8>(place, blocks[run], target.is_plain(place, 8));
  }
}
