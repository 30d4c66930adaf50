// The arrays of _format.py. A crew shares a vector, and each of its lanes has two blocks of the code.
#include "_core/_cuda/rows.cuh"
#include "attention/_cuda/vectors.cuh"

constexpr int THREADS = 256, PIECE = 4;  // A Piece is a lane's first block of a key and of a value, then its second.

#include "lattice/_cuda/banked_codebook.cuh"

struct Coordinates {
  float at[OWN_SIZE];
  DEVICE float operator[](int k) const { return at[k]; }
};

// This and the next are whole words, or the compiler would wait for each read in order to unpack it.
struct Elements {
  Eight<Element> blocks[2];
  DEVICE float operator[](int k) const { return blocks[k / 8][k % 8]; }
};

struct Scales {
  u32 pair;
  DEVICE float of(int which) const { return __uint_as_float(which ? pair & 0xffff0000 : pair << 16); }
};

DEVICE Elements rounded(const Coordinates& x) {
  Elements elements = {};
#pragma unroll
  for (int k = 0; k < OWN_SIZE; ++k) {
    Element own;
    store(own, x[k]), elements.blocks[k / 8].set(k % 8, own);
  }
  return elements;
}

struct CodedArgs {
  Piece* codes;
  Scales* scales;
  Elements* means;
  Elements* exact;
  i64* sink_positions;
  i64 kv_heads;
  i64 capacity;
  i64 sink;
  i64 ring;
};

DEVICE int own_piece() { return lane() % CREW; }
DEVICE bool has_piece() { return CREW == ALL_PIECES || own_piece() < ALL_PIECES; }
DEVICE i64 coded_tokens(i64 length, i64 window) { return max(length - max(window, i64(1)), i64(0)) & -SEGMENT; }

// The lane's parts of one batch row's KV head
struct Head {
  Piece* codes;
  Scales* scales;
  Elements *means, *exact;

  DEVICE Head(const CodedArgs& args, i64 row) : Head(args, row, args.capacity) {}
  DEVICE Head(const CodedArgs& args, i64 row, i64 room_for_codes)
      : codes(own(args.codes, row * room_for_codes)), scales(args.scales + row * room_for_codes),
        means(own(args.means, row * ((args.capacity - 1) / SEGMENT + 1))),
        exact(own(args.exact, row * (args.sink + args.ring) * 2)) {}

  template <class Part>
  static DEVICE Part* own(Part* start, i64 vector) { return start + (vector * ALL_PIECES + own_piece()); }
};

DEVICE float sum_of_crew(float x) {
#pragma unroll
  for (int gap = 1; gap < CREW; gap *= 2) x += __shfl_xor_sync(ALL_LANES, x, gap);
  return x;
}

__device__ const unsigned short FLIPS_OF[16] = {FLIPS};

// Signs, and then a Hadamard transform for each bit of DIMENSIONS. The whole warp calls it.
struct Rotator {
  const u32 flips = FLIPS_OF[own_piece()];
  const int levels = 31 - __clz((16 * own_piece() | 15) ^ DIMENSIONS);

  DEVICE void flip(float (&x)[16]) const {
#pragma unroll
    for (int k = 0; k < 16; ++k) x[k] = flips >> k & 1 ? -x[k] : x[k];
  }

  DEVICE void mix(float (&x)[16]) const {
    const float scale = (levels % 2 ? 0.70710678f : 1) * __int_as_float(127 - levels / 2 << 23);
#pragma unroll
    for (float& own : x) own *= scale;
#pragma unroll
    for (int k = 0; k < 64; ++k) {
      if (k % 16 >> k / 16 & 1) continue;
      const float low = x[k % 16], high = x[k % 16 + (1 << k / 16)];
      x[k % 16] = low + high, x[k % 16 + (1 << k / 16)] = low - high;
    }
#pragma unroll
    for (int gap = 1; gap < CREW; gap *= 2)
#pragma unroll
      for (float& own : x) {
        const float partner = __shfl_xor_sync(ALL_LANES, own, gap);
        if (16 * gap < 1 << levels) own = lane() & gap ? partner - own : partner + own;
      }
  }

  DEVICE void forward(float (&x)[16]) const { flip(x), mix(x); }
  DEVICE void back(float (&x)[16]) const { mix(x), flip(x); }
};
