// The first LEVELS of the Hadamard transform of a contiguous matrix's rows. The matrix is taken as one long vector,
// and level b combines the places that differ in bit b. So a block's tile may hold many rows, or part of one.
#include "_core/_cuda/butterflies.cuh"

using Source = SOURCE;
using Target = TARGET;
using Real = RealOf<Source>;

struct LowLevelsArgs {
  Source* source;
  Target* target;
  i64 count;
  double scale;
};

constexpr int WARP_BITS = TILE_BITS - 10, THREADS = 32 << WARP_BITS;
constexpr int NEIGHBOURS = 32 >> WARP_BITS;  // For the last levels, a thread takes this many of each warp's block.

extern "C" __global__ void __launch_bounds__(THREADS, sizeof(Real) == 4 ? 1024 / THREADS : 1)
    hadamard_low_levels(const __grid_constant__ LowLevelsArgs args) {
  Real* tile = reinterpret_cast<Real*>(shared_memory());
  const int warp = threadIdx.x / 32;
  const i64 first = i64(blockIdx.x) << TILE_BITS;
  const Runs<Source> runs({args.source, args.count}, first + warp * BLOCK);
  Butterflies<Real> own;
  // With the whole scale applied first, no value on the way is larger than the largest result.
#pragma unroll
  for (int k = 0; k < 32; ++k) own.at[k] = runs[k] * Real(args.scale);
#pragma unroll
  for (int bit = 0; bit < 5; ++bit)
    if ((bit < 3 ? bit : bit + 5) < LEVELS) own.level(bit);
  own.write_runs(tile + warp * PADDED_BLOCK);
  __syncwarp();

  own.read_comb(tile + warp * PADDED_BLOCK);
#pragma unroll
  for (int bit = 0; bit < 5; ++bit)
    if (bit + 3 < LEVELS) own.level(bit);
  own.write_comb(tile + warp * PADDED_BLOCK);
  __syncthreads();

  const int place = threadIdx.x * NEIGHBOURS;
#pragma unroll
  for (int block = 0; block < 1 << WARP_BITS; ++block)
    own.read<NEIGHBOURS>(tile + block * PADDED_BLOCK + padded(place), block * NEIGHBOURS);
#pragma unroll
  for (int bit = 0; bit < WARP_BITS; ++bit)
    if (bit + 10 < LEVELS) own.level(5 - WARP_BITS + bit);
  const Row<Target> target = {args.target, args.count};
  const auto write = [&](bool plain) {
#pragma unroll
    for (int block = 0; block < 1 << WARP_BITS; ++block)
      target.write<NEIGHBOURS>(first + block * BLOCK + place, own.at + block * NEIGHBOURS, plain);
  };
  if (target.is_plain(first, 1 << TILE_BITS)) write(true);
  else write(false);
}
