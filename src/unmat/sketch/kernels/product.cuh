// What every product with a sketch is given, and the words that its matrix is made of (docs/sketch-design.md).
#include "_core/kernels/groups.cuh"
#include "_core/kernels/rows.cuh"

using Element = ELEMENT;
using Real = RealOf<Element>;

enum Kind { GAUSSIAN, RADEMACHER, SRHT, SPARSE_SIGN };

// The matrix's `width` columns from `offset`.
struct MatrixTask {
  const u64* seed;
  i64 sketch_dim;
  i64 offset;
  i64 width;
  i64 bands;
  double scale;
};

// A projection takes [vectors, width] to [vectors, sketch_dim], and a lift goes back. The target is contiguous.
struct VectorsTask {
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

constexpr u64 GOLDEN = 0x9e3779b97f4a7c15ULL;

DEVICE u64 mixed(u64 z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ULL;
  z = (z ^ z >> 27) * 0x94d049bb133111ebULL;
  return z ^ z >> 31;
}

DEVICE u64 counted(i64 counter) { return u64(counter + 1) * GOLDEN; }
DEVICE u64 word(u64 key, i64 counter) { return mixed(key + counted(counter)); }
DEVICE u64 key_of(const MatrixTask& matrix, Kind kind) { return word(mixed(*matrix.seed), kind); }

struct Band {
  int top, height;

  DEVICE Band(const MatrixTask& matrix, int band)
      : top(band * matrix.sketch_dim / matrix.bands), height((band + 1) * matrix.sketch_dim / matrix.bands - top) {}

  // Of a sparse matrix, how far down the band a column's word puts its entry.
  DEVICE u32 row_of(u64 bits) const { return __umulhi(bits >> 32, height); }
};
