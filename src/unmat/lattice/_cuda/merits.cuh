// What a row brings to its merit, as _scoring.py has it.
#include "lattice/_cuda/queries.cuh"

struct MeritArgs {
  const float* scales;
  const double* lengths;  // or null, as the next two may be
  const double* heights;
  const u8* allowed;
  i64 metric;
};

struct StoredRow {
  float scale = 0;
  u32 is_allowed = 0;
  double extra = 0;  // its length or its height

  DEVICE StoredRow(const MeritArgs& args, i64 row, i64 rows) {
    if (row >= rows) return;
    scale = args.scales[row], is_allowed = args.allowed ? args.allowed[row] : 1;
    if (const double* extras = args.lengths ? args.lengths : args.heights) extra = extras[row];
  }

  DEVICE double factor(const MeritArgs& args) const {
    return args.metric == COSINE && args.lengths && extra != 0 ? scale / extra : scale;
  }

  DEVICE double term(const MeritArgs& args) const {
    return args.metric == SQEUCLIDEAN ? -0.5 * extra * extra : args.lengths ? 0 : extra;
  }
};
