// HierarchicalQuantizer.decode, a thread to a block. Writing is the ceiling.
#include "lattice/kernels/nested.cuh"

using Element = ELEMENT;
using Target = Run<Element, DIMENSION>;

struct DecodeTask {
  UnitsTask units;
  const Codeword* codebook;
  const Codes* codes;
  Target* x;
  i64 total;
  i64 threads;  // of the launch
};

extern "C" __global__ void __launch_bounds__(512) decode_nested(const __grid_constant__ DecodeTask task) {
  const Codeword* codebook = COPIES ? copied(task.codebook, shared_memory()) : task.codebook;
  for (i64 block = i64(blockIdx.x) * blockDim.x + threadIdx.x; block < task.total; block += task.threads) {
    const Codes codes = task.codes[block];
    const auto values = codes.decoded<RealOf<Element>>(codebook, task.units);
    Target target;
#pragma unroll
    for (int k = 0; k < DIMENSION; ++k) round_to(target.at[k], values.at[k]);
    task.x[block] = target;
  }
}
