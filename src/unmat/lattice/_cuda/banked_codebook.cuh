// A copy of the codebook for each lane, at the start of shared memory, so that no two lanes ever meet in a bank.
#include "_core/_cuda/groups.cuh"
#include "_core/_cuda/rows.cuh"
#include "_runtime/ptx/pdl.cuh"
#include "lattice/_cuda/codebook.cuh"

struct BankedCodebook { u32 copies[256][32]; };

// A thread's share of the codebook, between its read and its copies.
struct Codewords {
  u32 at[2048 / THREADS];

  DEVICE Codewords() {
#pragma unroll
    for (int k = 0; k < 2048 / THREADS; ++k)
      read_ahead<1>(at + k, CODEWORDS + (k * THREADS + threadIdx.x % THREADS) / 8);
  }

  DEVICE void share() const {
#pragma unroll
    for (int k = 0; k < 2048 / THREADS; ++k)
      reinterpret_cast<Run<u32, 4>*>(shared_memory())[k * THREADS + threadIdx.x] = {at[k], at[k], at[k], at[k]};
  }
};

// The codes of PIECE adjacent blocks of a row, which a lane takes at once.
struct Piece {
  static constexpr int WORDS = PIECE * BITS / 4, AT_ONCE = WORDS % 4 == 0 ? 4 : WORDS % 2 == 0 ? 2 : 1;
  alignas(4 * AT_ONCE) u32 words[WORDS];

  DEVICE void read(const u8* address) {
#pragma unroll
    for (int at = 0; at < WORDS; at += AT_ONCE) read_ahead<AT_ONCE>(words + at, address + 4 * at);
  }

  DEVICE Octet weights(int block) const {
    return bytes_of([&](int level) {
      // One instruction picks the byte, multiplies it by the stride and adds the lane's bank.
      const int at = BITS * block + level;
      const u32 offset = __dp4a(words[at / 4], 128u << at % 4 * 8, 4u * lane());
      return *reinterpret_cast<const u32*>(shared_memory() + offset);
    });
  }
};
