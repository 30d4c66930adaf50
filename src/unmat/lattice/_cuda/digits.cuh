// Rotates vectors and turns them into fixed point, as DIGITS signed bytes of the largest value's range. Each digit of a
// vector is one column of the product.
#include "lattice/_cuda/codebook.cuh"
#include "lattice/_cuda/operands.cuh"

constexpr int DIGITS = sizeof(Element), PAIRS = PIECE / 2;
constexpr int LARGEST = DIGITS == 2 ? 0x7f7f : 0x7f000000;

// A rotated value can be 2^5 times the vector's largest, which for bfloat16 may be the largest float. Its few digits
// survive this much nearer to underflow. A float's would not.
DEVICE constexpr int headroom_of(BFloat16*) { return 5; }
DEVICE constexpr int headroom_of(void*) { return 0; }
constexpr int HEADROOM = headroom_of(static_cast<Element*>(nullptr));

struct alignas(16) Pair { Octet at[2]; };

DEVICE u32 magnitude_bits(float x) { return __float_as_int(x) & 0x7fffffff; }

// It starts as zeros.
struct alignas(16) Summary {
  int offsets[DIGITS];  // each digit's product with the coordinates' offsets
  u32 largest;  // a float's bits. Those of a NaN are the highest.

  DEVICE void include(u32 of_lane) {
    const u32 of_warp = __reduce_max_sync(ALL_LANES, of_lane);
    if (lane() == 0) atomicMax(&largest, of_warp);
  }

  DEVICE VectorTerms terms(const RotationArgs& rotation) const {
    i64 offset = 0;
#pragma unroll
    for (int digit = DIGITS - 1; digit >= 0; --digit) offset = 256 * offset + offsets[digit];
    const float size = __uint_as_float(largest);  // An infinity makes the unit NaN.
    const double step = HEADROOM && rotation.mixes ? double(1 << HEADROOM) / LARGEST : 1.0 / LARGEST;
    return VectorTerms::of(offset, double(size + (size - size)) * step);
  }
};

// A batch's columns as mma's lanes read them: for each step and each pair of a piece's blocks, for each column, the 16
// bytes of each of the step's 4 pieces.
struct Digits {
  char* bytes;
  int columns;

  DEVICE Pair& of(u32 step, int pair, int column, int piece) const {
    return (reinterpret_cast<Pair*>(bytes) + u32(4 * column + piece))[(step * PAIRS + pair) * (4 * columns)];
  }

  DEVICE void write(u32 block, int first_column, const Octet (&digits)[DIGITS]) const {
#pragma unroll
    for (int k = 0; k < DIGITS; ++k)
      of(block / (4 * PIECE), block % PIECE / 2, first_column + k, block / PIECE % 4).at[block % 2] = digits[k];
  }
};

// Byte `which` of each of four words.
DEVICE u32 gathered(const u32* words, int which) {
  const u32 pick = 0x40 + 0x11 * which;
  return __byte_perm(__byte_perm(words[0], words[1], pick), __byte_perm(words[2], words[3], pick), 0x5410);
}

constexpr u32 RAISED = 0x80808080;

// The low bytes are x times the factor, rounded, with 128 added to each.
DEVICE u32 raised_digits(float x, float factor) {
  if constexpr (DIGITS == 2) return __float_as_int(fmaf(x, factor, 0x1p23f + 0x8080));
  else return __float2int_rn(x * factor) + RAISED;
}

DEVICE constexpr u32 packed_offsets(int first) {
  return offset_of(first) | offset_of(first + 1) << 8 | offset_of(first + 2) << 16 | u32(offset_of(first + 3)) << 24;
}

// Makes a lane's digits of a vector whose largest value is known.
struct DigitMaker {
  float lift, factor;
  int offsets[DIGITS] = {};

  DEVICE explicit DigitMaker(const Summary& summary) {
    const float largest = __uint_as_float(summary.largest);
    lift = largest < 0x1p-60f ? 0x1p64f : 1;  // Without it, the factor could overflow.
    factor = largest > 0 ? LARGEST / (largest * lift) : 0;
  }

  DEVICE void write(const float (&values)[8], Digits layout, u32 block, int first_column) {
    constexpr u32 FIRST = packed_offsets(0), SECOND = packed_offsets(4);
    const u32 of_zeros = __dp4a(RAISED, FIRST, __dp4a(RAISED, SECOND, 0u));
    u32 words[8];
    Octet digits[DIGITS];
#pragma unroll
    for (int k = 0; k < 8; ++k) words[k] = raised_digits(values[k] * lift, factor);
#pragma unroll
    for (int digit = 0; digit < DIGITS; ++digit) {
      const Octet raised = {gathered(words, digit), gathered(words + 4, digit)};
      digits[digit] = {raised.first ^ RAISED, raised.second ^ RAISED};
      offsets[digit] = __dp4a(raised.first, FIRST, __dp4a(raised.second, SECOND, offsets[digit] - of_zeros));
    }
    layout.write(block, first_column, digits);
  }

  DEVICE void add_offsets(Summary& summary) const {
#pragma unroll
    for (int digit = 0; digit < DIGITS; ++digit) {
      const int offset = __reduce_add_sync(ALL_LANES, u32(offsets[digit]));
      if (lane() == 0) atomicAdd(summary.offsets + digit, offset);
    }
  }
};
