// Rotates vectors, or rotates them back, a warp to a segment.
#include "lattice/_cuda/rotation.cuh"

using Source = SOURCE;
using Target = TARGET;

struct RotateArgs {
  RotationArgs rotation;
  Source* source;
  Target* target;
  const float* divisors;  // one for each vector, or null
  i64 vectors;
  i64 source_stride;
};

extern "C" __global__ void __launch_bounds__(128) rotate_vectors(const __grid_constant__ RotateArgs args) {
  const RotationArgs& rotation = args.rotation;
  const i64 segments = (rotation.width - 1) / SEGMENT + 1, item = blockIdx.x * 4LL + threadIdx.x / 32;
  const i64 vector = item / segments, start = item % segments * SEGMENT;
  if (vector >= args.vectors) return;
  const i64 taken = BACK ? rotation.width : rotation.features, given = BACK ? rotation.features : rotation.width;

  const float factor = !args.divisors ? 1 : args.divisors[vector] > 0 ? 1 / args.divisors[vector] : 0;
  Segment<RealOf<Source>> segment(Row<Source>{args.source + vector * args.source_stride, taken}, start, factor);
  if (rotation.mixes) segment.mix<BACK>(rotation, start);

  const Row<Target> target = {args.target + vector * given, given};
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    const i64 place = start + RUN * run + 8 * lane();
    if (place < given) target.write<8>(place, segment.blocks[run], target.is_plain(place, 8));
  }
}
