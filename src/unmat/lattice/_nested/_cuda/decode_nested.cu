// HierarchicalQuantizer.decode, a thread to a block. Writing is the ceiling.
#include "lattice/_nested/_cuda/code.cuh"

using Element = ELEMENT;
using Target = Run<Element, DIMENSION>;

struct DecodeArgs {
  UnitsArgs units;
  const Codeword* codebook;
  const Codes* codes;
  Target* x;
  i64 total;
  i64 threads;  // of the launch
};

extern "C" __global__ void __launch_bounds__(512) decode_nested(const __grid_constant__ DecodeArgs args) {
  const Codeword* codebook = COPIES ? copied(args.codebook, shared_memory()) : args.codebook;
  for (i64 block = i64(blockIdx.x) * blockDim.x + threadIdx.x; block < args.total; block += args.threads) {
    const Codes codes = args.codes[block];
    const auto values = codes.decoded<RealOf<Element>>(codebook, args.units);
    Target target;
#pragma unroll
    for (int k = 0; k < DIMENSION; ++k) round_to(target.at[k], values.at[k]);
    args.x[block] = target;
  }
}
