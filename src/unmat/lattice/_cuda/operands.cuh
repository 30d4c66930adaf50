// What the kernels of a product are given. Up to three matrices may share the vectors.
// Or one matrix is a stack of experts, each batch of vectors has its own, and a vector is a pair of token and expert.
#include "lattice/_cuda/rotation.cuh"

using Element = ELEMENT;

// What turns the integer sums of a vector's digits back into its products.
template <int DIGITS>
struct alignas(16) Terms {
  i64 offset;
  double unit;  // In a double, no order of the factors can leave the range.

  static DEVICE Terms of(i64 offset, double unit) { return {offset, unit}; }

  DEVICE float product(const int* sums, int stride, float scale, float bias) const {
    i64 total = 0;
#pragma unroll
    for (int digit = DIGITS - 1; digit >= 0; --digit) total = 256 * total + 4LL * sums[digit * stride];
    return float((total - offset) * (unit * scale)) + bias;
  }
};

// Half precision is served by floats, which end a large tile microseconds sooner. The unit is split into a factor
// before the row's scale and one after it, so that only a result out of range takes a step out of range.
template <>
struct alignas(16) Terms<2> {
  int high_offset;
  float low_offset, early, late;

  static DEVICE Terms of(i64 offset, double unit) {
    const bool is_large = unit > 1, is_small = unit < 0x1p-80;
    return {int(offset >> 10), float(int(offset) & 1023), is_large ? 1 : is_small ? 0x1p-80f : float(unit),
            is_large ? float(unit) : is_small ? float(unit * 0x1p80) : 1};
  }

  DEVICE float product(const int* sums, int stride, float scale, float bias) const {
    const float total = fmaf(float(sums[stride] - high_offset), 1024.f, fmaf(float(sums[0]), 4.f, -low_offset));
    return fmaf(total * early * scale, late, bias);
  }
};

using VectorTerms = Terms<sizeof(Element)>;

struct VectorsArgs {
  RotationArgs rotation;
  Element* x;
  i64 vectors;  // with the gaps in experts' batches
  i64 x_stride;
  i64 repeats;  // pairs to a row of x
  i64 experts;
  const i64* owners;  // each batch's expert, or null
  const int* places;  // each vector's pair, and -1 for a gap; or null, if they are in order
  const int* used_batches;  // with `places`
  char* digits;  // from an earlier kernel, as are the terms
  VectorTerms* terms;
  float* stage;  // or null, if shared memory has room
};

struct MatrixArgs {
  const float* scales;
  const Element* bias;  // or null
  Element* y;
  i64 rows;  // of an expert
  i64 first_block;  // Blocks of rows are numbered through all the matrices.
};

struct MatricesArgs {
  MatrixArgs first;
  MatrixArgs second;
  MatrixArgs third;
};

DEVICE int matrix_of(const MatricesArgs& matrices, u32 row_block) {
  return (row_block >= u32(matrices.second.first_block)) + (row_block >= u32(matrices.third.first_block));
}

DEVICE u32 segments_of(const VectorsArgs& args) { return (u32(args.rotation.width) - 1) / SEGMENT + 1; }

DEVICE int place_of(const VectorsArgs& args, u32 vector) {
  return args.places ? args.places[vector] : vector < u32(args.vectors) ? int(vector) : -1;
}

// No number that a router gives can lead outside the stack.
DEVICE u32 expert_of(const VectorsArgs& args, u32 batch) {
  return args.owners ? min(u32(args.owners[batch]), u32(args.experts) - 1) : 0;
}
