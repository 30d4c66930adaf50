// What a row brings to its merit, as _scoring.py has it, and to an upper bound on that.
#include "_core/_cuda/topk.cuh"
#include "lattice/_cuda/queries.cuh"

struct MeritArgs {
  const float* scales;
  const double* lengths;  // or null, as the next two may be
  const double* heights;
  const u8* allowed;
  i64 metric;
  double error;  // the most by which a sum can be off, in the bounds' unit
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

// A bound allows for every rounding. Where a float could not hold a term it is infinite, which costs only time.
// A row that is not allowed has NaN for its margin, which fmaxf passes over.
struct RowTerms {
  float factor, margin, term;

  DEVICE static RowTerms of(const MeritArgs& args, const StoredRow& row) {
    const double exact_term = row.term(args);
    const float factor = row.factor(args), term = exact_term;
    if (!row.is_allowed) return {0, float(INF - INF), 0};
    const bool is_in_range = exact_term == 0 || (fabsf(term) > 0x1p-120f && fabsf(term) < 0x1p120f);
    if (!(is_in_range && fabsf(factor) < 0x1p90f)) return {0, float(INF), 0};
    return {factor, fabsf(factor) * float(args.error), term};
  }

  DEVICE RowTerms of_lane(int from) const {
    const auto theirs = [&](float own) { return __shfl_sync(ALL_LANES, own, from); };
    return {theirs(factor), theirs(margin), theirs(term)};
  }

  DEVICE float raised_merit(int sum, float weight) const {
    return fmaf(term, weight, fmaf(factor, float(sum), margin));
  }
};

// In the bounds' unit. The high digit's sum starts from `first_sum`.
DEVICE int first_sum(const QueryTerms& query) { return -int(query.offset >> 10); }
DEVICE int joined(const int (&digits)[2]) { return digits[1] + (digits[0] >> 8); }

// Returns a bound, as a merit of topk.cuh, on the rows of which this is the highest raised merit.
DEVICE u32 bound_of(float raised, float slack) {
  const float finite = fmaxf(raised, -0x1p127f);
  return raised == raised ? merit_of(fmaf(fabsf(finite), 0x1p-20f, finite) + slack) : NO_MERIT;
}
