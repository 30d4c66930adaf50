// What the kernels of a product are given. Up to three matrices may share the vectors.
// Or one matrix is a stack of experts, each batch of vectors has its own, and a vector is a pair of token and expert.
#include "lattice/_cuda/rotation.cuh"

using Element = ELEMENT;

// What turns a vector's integer sums back into its products.
struct alignas(16) VectorTerms {
  i64 offset;
  double unit;  // In a double, no order of the factors can leave the range.
};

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
  char* digits;  // from prepare_vectors.cu, as are the terms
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

DEVICE int place_of(const VectorsArgs& args, u32 vector) {
  return args.places ? args.places[vector] : vector < u32(args.vectors) ? int(vector) : -1;
}

// No number that a router gives can lead outside the stack.
DEVICE u32 expert_of(const VectorsArgs& args, u32 batch) {
  return args.owners ? min(u32(args.owners[batch]), u32(args.experts) - 1) : 0;
}
