// Writes out a tile of the rotated matrix, a thread to a block of 8 weights. Writing is the ceiling.
#include "_core/_cuda/rows.cuh"
#include "lattice/_cuda/codebook.cuh"

using Element = ELEMENT;

constexpr int THREADS = 256, ITEMS = 4;

struct DecodeArgs {
  const u8* codes;
  const float* scales;  // or null, for the integers
  Element* tile;
  i64 rows;
  i64 blocks;
  i64 row_bytes;
};

struct alignas(BITS == 3 ? 1 : BITS) Codes { u8 at[BITS]; };

extern "C" __global__ void __launch_bounds__(THREADS) decode_tile(const __grid_constant__ DecodeArgs args) {
  u32* codewords = reinterpret_cast<u32*>(shared_memory());
  const i64 start = i64(blockIdx.x) * THREADS * ITEMS, top = start / args.blocks;
  const u32 blocks = args.blocks, left = start - top * blocks + threadIdx.x;
  Codes codes[ITEMS];
  float scales[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const u32 block = left + item * THREADS;
    const i64 row = min(top + block / blocks, args.rows - 1);
    codes[item] = reinterpret_cast<const Codes*>(args.codes + row * args.row_bytes)[block % blocks];
    scales[item] = args.scales ? args.scales[row] : 1;
  }
  codewords[threadIdx.x] = CODEWORDS[threadIdx.x];
  __syncthreads();

  const Row<Element> tile = {args.tile, 8 * args.rows * args.blocks};
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const Octet bytes = bytes_of([&](int level) { return codewords[codes[item].at[level]]; });
    RealOf<Element> weights[8];
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      // In this float, the second byte counts fours. A conversion would take eight times as long.
      const u32 word = k < 4 ? bytes.first : bytes.second;
      const float raised = __uint_as_float(__byte_perm(word, 0x48000000, 0x7404 | k % 4 << 4));
      weights[k] = RealOf<Element>(raised - float(0x20000 + offset_of(k))) * scales[item];
    }
    const i64 first = 8 * (start + item * THREADS + threadIdx.x);
    if (first < tile.length) tile.write<8>(first, weights, true);
  }
}
