// What every product with a sketch is given, and the words that its matrix is made of (docs/sketch-design.md).
#include "_core/_cuda/groups.cuh"
#include "_core/_cuda/rng.cuh"
#include "_core/_cuda/rows.cuh"

using Element = ELEMENT;
using Real = RealOf<Element>;

enum Kind { GAUSSIAN, RADEMACHER, SRHT, SPARSE_SIGN };

// The matrix's `width` columns from `offset`.
struct MatrixArgs {
  const u64* seed;
  i64 sketch_dim;
  i64 offset;
  i64 width;
  i64 bands;
  double scale;
};

// A projection takes [vectors, width] to [vectors, sketch_dim], and a lift goes back. The target is contiguous.
struct VectorsArgs {
  Element* source;
  Element* target;
  i64 vectors;
  i64 source_stride;
};

#ifdef QUANTILES
// The 2^15 positive Gaussian values, in float16. As a part of the module they need no allocation or upload,
// which would break the capture of a graph.
__device__ const Run<u64, 1 << 13> NORMAL_SIZES = {{QUANTILES}};
#endif

DEVICE u64 key_of(const MatrixArgs& matrix, Kind kind) { return word(mixed(*matrix.seed), kind); }

struct Band {
  int top, height;

  DEVICE Band(const MatrixArgs& matrix, int band)
      : top(band * matrix.sketch_dim / matrix.bands), height((band + 1) * matrix.sketch_dim / matrix.bands - top) {}

  // Of a sparse matrix, how far down the band a column's word puts its entry.
  DEVICE u32 row_of(u64 bits) const { return __umulhi(bits >> 32, height); }
};
