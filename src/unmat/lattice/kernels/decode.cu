// Writes out a tile of the rotated matrix, a thread to a block of 8 weights. Writing is the ceiling.
#include "_core/kernels/rows.cuh"
#include "lattice/kernels/codebook.cuh"

using Element = ELEMENT;

constexpr int THREADS = 256, TURNS = 4;

struct DecodeTask {
  const u8* codes;
  const float* scales;  // or null, for the integers
  Element* tile;
  i64 rows;
  i64 blocks;
  i64 row_bytes;
};

struct alignas(BITS == 3 ? 1 : BITS) Codes { u8 at[BITS]; };

extern "C" __global__ void __launch_bounds__(THREADS) decode_tile(const __grid_constant__ DecodeTask task) {
  u32* codewords = reinterpret_cast<u32*>(shared_memory());
  const i64 start = i64(blockIdx.x) * THREADS * TURNS, top = start / task.blocks;
  const u32 blocks = task.blocks, left = start - top * blocks + threadIdx.x;
  Codes codes[TURNS];
  float scales[TURNS];
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const u32 block = left + turn * THREADS;
    const i64 row = min(top + block / blocks, task.rows - 1);
    codes[turn] = reinterpret_cast<const Codes*>(task.codes + row * task.row_bytes)[block % blocks];
    scales[turn] = task.scales ? task.scales[row] : 1;
  }
  codewords[threadIdx.x] = CODEWORDS[threadIdx.x];
  __syncthreads();

  const Row<Element> tile = {task.tile, 8 * task.rows * task.blocks};
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const Octet bytes = bytes_of([&](int level) { return codewords[codes[turn].at[level]]; });
    RealOf<Element> weights[8];
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      // In this float, the second byte counts fours. A conversion would take eight times as long.
      const u32 word = k < 4 ? bytes.first : bytes.second;
      const float raised = __uint_as_float(__byte_perm(word, 0x48000000, 0x7404 | k % 4 << 4));
      weights[k] = RealOf<Element>(raised - float(0x20000 + offset_of(k))) * scales[turn];
    }
    const i64 first = 8 * (start + turn * THREADS + threadIdx.x);
    if (first < tile.length) tile.write<8>(first, weights, true);
  }
}
