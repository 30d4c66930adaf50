// Writes vectors' digits for gemm_int8.cu, when each of its blocks has too many to make.
#include "lattice/_cuda/preparation.cuh"

#define WARPS (blockDim.x / 32)
#include "lattice/_cuda/converter.cuh"

extern "C" __global__ void IN_CLUSTERS __maxnreg__(48) prepare_vectors(const __grid_constant__ PrepareArgs args) {
  const VectorsArgs& source = args.source;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Portion portion(args);
  pdl_launch_dependents();
  shared.start();
  pdl_wait();
  const Element* x = portion.x(source);
  if (!x) return;
  const i64 segments_before = i64(portion.vector) * segments_of(source) + portion.first_segment;
  float* stage = source.stage ? source.stage + segments_before * SEGMENT : reinterpret_cast<float*>(&shared + 1);
  const Converter converter = {source, x, 1, stage, &shared.summary, portion.first_segment, portion.segments};
  converter.mix_runs();
  converter.mix_segments();
  shared.agree_on_largest(portion.rank);
  converter.write({portion.digits, int(args.columns)}, portion.first_column, args.length);
  write_terms(source, portion, shared);
}
