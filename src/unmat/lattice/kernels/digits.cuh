// Rotates vectors and turns them into fixed point, as DIGITS signed bytes of the largest value's range. Each digit of a
// vector is one column of the product. Columns are laid out as the lanes read them: for each step and each pair of a
// piece's blocks, for each column, the 16 bytes of each of the step's 4 pieces.
#include "lattice/kernels/codebook.cuh"
#include "lattice/kernels/rotation.cuh"

using Element = ELEMENT;

constexpr int DIGITS = sizeof(Element), WARPS = THREADS / 32, PAIRS = PIECE / 2;
constexpr int LARGEST = DIGITS == 2 ? 0x7f7f : 0x7f000000;

struct alignas(16) Pair { Octet at[2]; };

struct VectorsTask {
  RotationTask rotation;
  Element* x;
  i64 vectors;
  i64 x_stride;
};

// What turns a vector's integer sums back into its products. It starts as zeros.
struct alignas(16) Summary {
  u64 offset;  // the vector's product with the coordinates' offsets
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

DEVICE void write_segment(const Segment<float>& segment, int first, Summary& summary, Digits digits, int column) {
  const float largest = __uint_as_float(summary.largest), lift = largest < 0x1p-60f ? 0x1p64f : 1;
  const float factor = largest > 0 ? LARGEST / (largest * lift) : 0;
  i64 offset = 0;
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    u32 words[8];
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const int value = __float2int_rn(segment.at[8 * run + k] * lift * factor);
      offset += i64(value) * offset_of(k);
      constexpr u32 HALVES = DIGITS == 2 ? 0x80 : 0x808080;  // These make the lower digits signed too.
      words[k] = value + HALVES ^ HALVES;
    }
#pragma unroll
    for (int digit = 0; digit < DIGITS; ++digit)
      digits.of((first + segment.place(run)) / 8, column + digit) = {gathered(words, digit), gathered(words + 4, digit)};
  }
  const i64 high = int(__reduce_add_sync(ALL_LANES, u32(offset >> 24)));
  const u32 low = __reduce_add_sync(ALL_LANES, u32(offset) & 0xffffff);
  if (lane() == 0) atomicAdd(&summary.offset, u64(high * (1 << 24) + low));
}

// The block takes `count` vectors from `first_vector`. Its warps share out their segments, and keep the last one in
// registers while they agree on the largest values. `meanwhile` runs before that, but after the first reads, which
// would otherwise queue behind its own.
template <class Work>
DEVICE void write_digits(const VectorsTask& task, i64 first_vector, int count, Summary* summaries, Digits digits,
                         int first_column, Work meanwhile) {
  const int segments = (int(task.rotation.width) - 1) / SEGMENT + 1, items = count * segments;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  Segment<float> segment;
  int vector, first;
  const auto read = [&](int item) {
    vector = count == 1 ? 0 : item / segments, first = (item - vector * segments) * SEGMENT;
    segment.read(Row<Element>{task.x + (first_vector + vector) * task.x_stride, task.rotation.features}, first);
  };

  int item = warp;
#pragma unroll 1
  for (; item < items; item += WARPS) {
    read(item);
    segment.rotate(task.rotation, first);
    u32 largest = 0;
#pragma unroll
    for (int k = 0; k < 32; ++k) largest = max(largest, u32(__float_as_int(segment.at[k])) & 0x7fffffff);
    largest = __reduce_max_sync(ALL_LANES, largest);
    if (lane() == 0) atomicMax(&summaries[vector].largest, largest);
  }
  meanwhile();
  __syncthreads();
#pragma unroll 1
  for (item -= WARPS; item >= 0; item -= WARPS) {
    if (item + WARPS < items) read(item), segment.rotate(task.rotation, first);
    write_segment(segment, first, summaries[vector], digits, first_column + DIGITS * vector);
  }
  __syncthreads();
}
