// The codes of blocks whose targets are given.
#include "lattice/_cuda/beam.cuh"

constexpr int WARPS = 4;

struct EncodeArgs {
  const Point* targets;
  u8* codes;
  i64 blocks;
  i64 bits;
  i64 warps;
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) encode_blocks(const __grid_constant__ EncodeArgs args) {
  const BeamSearch search;
  for (i64 block = i64(blockIdx.x) * WARPS + threadIdx.x / 32; block < args.blocks; block += args.warps) {
    const u32 path = __shfl_sync(ALL_LANES, search(args.targets[block], args.bits).path, 0);
    if (lane() < args.bits) args.codes[block * args.bits + lane()] = path >> 8 * lane();
  }
}
