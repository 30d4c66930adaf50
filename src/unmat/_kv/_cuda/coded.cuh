// The arrays of _format.py. A crew shares a vector, and each of its lanes has one block of the code.
#include "_core/_cuda/rows.cuh"
#include "attention/_cuda/vectors.cuh"

constexpr int BLOCKS = DIMENSIONS / 8;

// These three are whole words, or the compiler would wait for each read in order to unpack it.
using Piece = Eight<Element>;

#if BITS == 3
using CodeWord = unsigned short;
#else
using CodeWord = u32;
#endif

// A block of a token's key and of its value
struct alignas(BITS == 3 ? 2 : 2 * BITS) Codes {
  CodeWord words[2 * BITS / sizeof(CodeWord)];
  DEVICE u32 byte(int at) const { return words[at / sizeof(CodeWord)] >> at % sizeof(CodeWord) * 8 & 255; }
};

struct Scales {
  u32 pair;
  DEVICE float of(int which) const { return __uint_as_float(which ? pair & 0xffff0000 : pair << 16); }
};

DEVICE Piece piece_of(const float (&x)[8]) {
  Piece piece = {};
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    Element rounded;
    store(rounded, x[k]), piece.set(k, rounded);
  }
  return piece;
}

struct CodedArgs {
  Codes* codes;
  Scales* scales;
  Element* means;
  Element* exact;
  i64* sink_positions;
  i64 kv_heads;
  i64 capacity;
  i64 sink;
  i64 ring;
};

struct Coordinates {
  float at[8];
  DEVICE float operator[](int k) const { return at[k]; }
};

DEVICE int own_block() { return lane() % CREW; }
DEVICE bool has_block() { return CREW == BLOCKS || own_block() < BLOCKS; }
DEVICE i64 coded_tokens(i64 length, i64 window) { return max(length - max(window, i64(1)), i64(0)) & -SEGMENT; }

// The lane's parts of one batch row's KV head
struct Head {
  Codes* codes;
  Scales* scales;
  Piece *means, *exact;

  DEVICE Head(const CodedArgs& args, i64 row)
      : codes(args.codes + (row * args.capacity * BLOCKS + own_block())), scales(args.scales + row * args.capacity),
        means(reinterpret_cast<Piece*>(args.means) + row * ((args.capacity - 1) / SEGMENT + 1) * BLOCKS + own_block()),
        exact(reinterpret_cast<Piece*>(args.exact) + row * (args.sink + args.ring) * 2 * BLOCKS + own_block()) {}
};

DEVICE float sum_of_crew(float x) {
#pragma unroll
  for (int gap = 1; gap < CREW; gap *= 2) x += __shfl_xor_sync(ALL_LANES, x, gap);
  return x;
}

__device__ const u8 FLIPS_OF[32] = {FLIPS};

// Signs, and then a Hadamard transform for each bit of DIMENSIONS. The whole warp calls it.
struct Rotator {
  const u32 flips = FLIPS_OF[own_block()];
  const int levels = 31 - __clz((8 * own_block() | 7) ^ DIMENSIONS);

  DEVICE void flip(float (&x)[8]) const {
#pragma unroll
    for (int k = 0; k < 8; ++k) x[k] = flips >> k & 1 ? -x[k] : x[k];
  }

  DEVICE void mix(float (&x)[8]) const {
    const float scale = (levels % 2 ? 0.70710678f : 1) * __int_as_float(127 - levels / 2 << 23);
#pragma unroll
    for (float& own : x) own *= scale;
#pragma unroll
    for (int k = 0; k < 24; ++k) {
      if (k % 8 >> k / 8 & 1) continue;
      const float low = x[k % 8], high = x[k % 8 + (1 << k / 8)];
      x[k % 8] = low + high, x[k % 8 + (1 << k / 8)] = low - high;
    }
#pragma unroll
    for (int gap = 1; gap < CREW; gap *= 2)
#pragma unroll
      for (float& own : x) {
        const float partner = __shfl_xor_sync(ALL_LANES, own, gap);
        if (8 * gap < 1 << levels) own = lane() & gap ? partner - own : partner + own;
      }
  }

  DEVICE void forward(float (&x)[8]) const { flip(x), mix(x); }
  DEVICE void back(float (&x)[8]) const { mix(x), flip(x); }
};
