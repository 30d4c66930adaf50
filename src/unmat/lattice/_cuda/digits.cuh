// Rotates vectors and turns them into fixed point, as DIGITS signed bytes of the largest value's range. Each digit of a
// vector is one column of the product. Columns are laid out as the lanes read them: for each step and each pair of a
// piece's blocks, for each column, the 16 bytes of each of the step's 4 pieces.
#include "lattice/_cuda/codebook.cuh"
#include "lattice/_cuda/rotation.cuh"

using Element = ELEMENT;

constexpr int DIGITS = sizeof(Element), WARPS = THREADS / 32, PAIRS = PIECE / 2;
constexpr int LARGEST = DIGITS == 2 ? 0x7f7f : 0x7f000000;

// A rotated value can be 2^5 times the vector's largest, which for bfloat16 may be the largest float. Its few digits
// survive this much nearer to underflow. A float's would not.
DEVICE constexpr int headroom_of(BFloat16*) { return 5; }
DEVICE constexpr int headroom_of(void*) { return 0; }
constexpr int HEADROOM = headroom_of(static_cast<Element*>(nullptr));

struct alignas(16) Pair { Octet at[2]; };

struct VectorsArgs {
  RotationArgs rotation;
  Element* x;
  i64 vectors;
  i64 x_stride;
};

// What turns a vector's integer sums back into its products. It starts as zeros.
struct alignas(16) Summary {
  int offsets[DIGITS];  // each digit's product with the coordinates' offsets
  u32 largest;  // a float's bits. Those of a NaN are the highest.
};

struct Digits {
  Pair* pairs;
  int columns;

  DEVICE Pair& of(u32 step, int pair, int column, int piece) const {
    return (pairs + u32(4 * column + piece))[(step * PAIRS + pair) * (4 * columns)];
  }

  DEVICE Octet& of(u32 block, int column) const {
    return of(block / (4 * PIECE), block % PIECE / 2, column, block / PIECE % 4).at[block % 2];
  }
};

// Byte `which` of each of four words.
DEVICE u32 gathered(const u32* words, int which) {
  const u32 pick = 0x40 + 0x11 * which;
  return __byte_perm(__byte_perm(words[0], words[1], pick), __byte_perm(words[2], words[3], pick), 0x5410);
}

// The low bytes are x times the factor, rounded, with 128 added to each.
DEVICE u32 raised_digits(float x, float factor) {
  if constexpr (DIGITS == 2) return __float_as_int(fmaf(x, factor, 0x1p23f + 0x8080));
  else return __float2int_rn(x * factor) + 0x80808080u;
}

DEVICE constexpr u32 packed_offsets(int first) {
  return offset_of(first) | offset_of(first + 1) << 8 | offset_of(first + 2) << 16 | u32(offset_of(first + 3)) << 24;
}

DEVICE u32 segments_of(const VectorsArgs& args) { return (u32(args.rotation.width) - 1) / SEGMENT + 1; }

// A thread block turns some segments of some vectors into digits in three passes, with a barrier after each. They wait
// for each other's numbers in `stage`. One product is short enough for these passes to count, so every warp has a share
// of each.
struct Converter {
  const VectorsArgs& args;
  const Element* x;
  int count;
  float* stage;
  Summary* summaries;
  u32 first_segment = 0, segments = segments_of(args);
  const u32 runs = 4 * segments;  // of a vector
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);

  // A run of a vector. The warps take turns along all of them.
  struct Cursor { u32 vector, run; };

  DEVICE Cursor after(Cursor cursor, u32 more) const {
    for (cursor.run += more; cursor.run >= runs; cursor.run -= runs) ++cursor.vector;
    return cursor;
  }

  DEVICE u32 start_of(Cursor cursor) const { return SEGMENT * first_segment + RUN * cursor.run; }

  // The halves of a lane's block lie apart, so that a warp's 16-byte accesses are adjacent.
  DEVICE Run<float, 4>& staged(Cursor cursor, int half) const {
    return reinterpret_cast<Run<float, 4>*>(stage)[(cursor.vector * runs + cursor.run) * 64 + 32 * half + lane()];
  }

  DEVICE Eight<Element> read(Cursor cursor) const {
    const Row<Element> row = {const_cast<Element*>(x) + cursor.vector * args.x_stride, args.rotation.features};
    return cursor.vector < count ? read_block(row, start_of(cursor) + 8 * lane()) : Eight<Element>{};
  }

  DEVICE void mix_runs() const {
    Cursor cursor = after({0, 0}, warp), next = after(cursor, WARPS);
    Eight<Element> stored = read(cursor), coming = read(next);
#pragma unroll 1
    while (cursor.vector < count) {
      const u32 place = start_of(cursor) + 8 * lane();
      float block[8];
#pragma unroll
      for (int k = 0; k < 8; ++k) block[k] = stored[k];
      if (args.rotation.mixes) flip_signs(block, args.rotation, place), mix_run<HEADROOM>(block, args.rotation, place);
      staged(cursor, 0) = {block[0], block[1], block[2], block[3]};
      staged(cursor, 1) = {block[4], block[5], block[6], block[7]};
      cursor = next, stored = coming, next = after(next, WARPS), coming = read(next);
    }
    __syncthreads();
  }

  // In place of its run, a warp takes a quarter of each of the segment's runs.
  DEVICE void mix_segments() const {
#pragma unroll 1
    for (Cursor cursor = after({0, 0}, warp); cursor.vector < count; cursor = after(cursor, WARPS)) {
      auto* pairs = reinterpret_cast<Run<float, 2>*>(stage) + (cursor.vector * runs + (cursor.run & ~3)) * (RUN / 2);
      pairs += cursor.run % 4 * 32 + lane();
      Run<float, 2> at[4];
#pragma unroll
      for (int run = 0; run < 4; ++run) at[run] = pairs[run * RUN / 2];
      const int length = args.rotation.mixes ? segment_length(args.rotation, start_of(cursor)) : 0;
#pragma unroll
      for (int k = 0; k < 2; ++k) mix_across_runs(at[0].at[k], at[1].at[k], at[2].at[k], at[3].at[k], length);
      u32 largest = 0;
#pragma unroll
      for (int run = 0; run < 4; ++run) {
        pairs[run * RUN / 2] = at[run];
        for (float value : at[run].at) largest = max(largest, u32(__float_as_int(value)) & 0x7fffffff);
      }
      largest = __reduce_max_sync(ALL_LANES, largest);
      if (lane() == 0) atomicMax(&summaries[cursor.vector].largest, largest);
    }
    __syncthreads();
  }

  DEVICE void write(Digits digits, int first_column) const {
    constexpr u32 RAISED = 0x80808080, FIRST = packed_offsets(0), SECOND = packed_offsets(4);
#pragma unroll 1
    for (Cursor cursor = after({0, 0}, warp); cursor.vector < count; cursor = after(cursor, WARPS)) {
      Summary& summary = summaries[cursor.vector];
      const Run<float, 4> halves[2] = {staged(cursor, 0), staged(cursor, 1)};
      const float largest = __uint_as_float(summary.largest), lift = largest < 0x1p-60f ? 0x1p64f : 1;
      const float factor = largest > 0 ? LARGEST / (largest * lift) : 0;  // Without the lift, it could overflow.
      u32 words[8];
#pragma unroll
      for (int k = 0; k < 8; ++k) words[k] = raised_digits(halves[k / 4].at[k % 4] * lift, factor);
#pragma unroll
      for (int digit = 0; digit < DIGITS; ++digit) {
        const Octet raised = {gathered(words, digit), gathered(words + 4, digit)};
        const int column = first_column + DIGITS * cursor.vector + digit;
        digits.of(start_of(cursor) / 8 + lane(), column) = {raised.first ^ RAISED, raised.second ^ RAISED};
        const u32 of_zeros = __dp4a(RAISED, FIRST, __dp4a(RAISED, SECOND, 0u));
        const u32 own = __dp4a(raised.first, FIRST, __dp4a(raised.second, SECOND, -of_zeros));
        const int offset = __reduce_add_sync(ALL_LANES, own);
        if (lane() == 0) atomicAdd(summary.offsets + digit, offset);
      }
    }
    __syncthreads();
  }
};
