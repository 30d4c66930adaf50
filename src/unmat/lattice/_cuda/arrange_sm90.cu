// Rotates vectors and writes them as float16 in the tiles that gemm_sm90.cu copies, a block to a vector.
// Each is first brought to a fixed range by a power of two, so no rotated value overflows or loses its digits.
#include "_runtime/ptx/pdl.cuh"
#include "_runtime/ptx/wgmma_tiles.cuh"
#include "lattice/_cuda/rotation.cuh"

using Element = ELEMENT;

constexpr int WARPS = 4;

struct ArrangeArgs {
  RotationArgs rotation;
  Element* x;
  i64 x_stride;
  Tile* tiles;  // [batches, turns, column_tiles]
  float* units;  // for each vector, what 512 stands for
  i64 k_tiles;  // of 64 coordinates: an even number
  i64 column_tiles;
};

// As a float stores it.
DEVICE u32 largest_exponent(const Row<Element>& x) {
  u32 largest = 0;
#pragma unroll 8
  for (i64 place = 8 * threadIdx.x; place < x.length; place += RUN * WARPS) {
    const Eight<Element> block = read_block(x, place);
#pragma unroll
    for (int k = 0; k < 8; ++k) largest = max(largest, u32(__float_as_int(block[k])) & 0x7fffffff);
  }
  u32* of_warps = reinterpret_cast<u32*>(shared_memory());
  largest = __reduce_max_sync(ALL_LANES, largest);
  if (lane() == 0) of_warps[threadIdx.x / 32] = largest;
  __syncthreads();
  return __reduce_max_sync(ALL_LANES, of_warps[lane() % WARPS]) >> 23;
}

// Lane q of a quad multiplies the q-th 32 of each 128 weights, and a product takes the q-th pair of every 8 numbers
// from it. So the pairs of four blocks that lie 32 apart are transposed.
DEVICE Run<u32, 4> interleaved(const float (&block)[8]) {
  Run<u32, 4> pairs;
#pragma unroll
  for (int k = 0; k < 4; ++k) pairs.at[k] = rounded_pair(Half{}, block[2 * k], block[2 * k + 1]);
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const int bit = 1 + k / 2, place = k < 2 ? 2 * k : k - 2;
    u32 &low = pairs.at[place], &high = pairs.at[place + bit];
    const bool is_high = lane() & 4 * bit;
    const u32 received = __shfl_xor_sync(ALL_LANES, is_high ? low : high, 4 * bit);
    low = is_high ? received : low, high = is_high ? high : received;
  }
  return pairs;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) arrange_vectors(const __grid_constant__ ArrangeArgs args) {
  pdl_launch_dependents();
  pdl_wait();
  const Row<Element> x = {args.x + blockIdx.x * args.x_stride, args.rotation.features};
  const u32 exponent = max(largest_exponent(x), 9u), tile = blockIdx.x / 64, across = args.column_tiles;
  if (threadIdx.x == 0) args.units[blockIdx.x] = __uint_as_float(exponent << 23);
  Tile* tiles = args.tiles + tile / across * args.k_tiles * across + tile % across;
  const int offset = Tile::place_of(blockIdx.x % 64, lane() % 2 * 4 + lane() / 4 % 4);
#pragma unroll 1
  for (i64 start = threadIdx.x / 32 * SEGMENT; start < args.rotation.width; start += WARPS * SEGMENT) {
    Segment<float> segment(x, start, __uint_as_float(254 + 9 - exponent << 23));
    if (args.rotation.mixes) segment.mix<false>(args.rotation, start);
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const Run<u32, 4> pairs = interleaved(segment.blocks[run]);
      const i64 k_tile = (start + RUN * run) / 64 + lane() / 16 * 2 + lane() / 2 % 2;
      if (k_tile < args.k_tiles) *reinterpret_cast<Run<u32, 4>*>(tiles[k_tile * across].bytes + offset) = pairs;
    }
  }
}
