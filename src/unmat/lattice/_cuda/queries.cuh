// Queries as prepare_queries.cu leaves them for the Tensor Cores: rotated, and rounded to two signed bytes, its digits.
// A tile is the 8 columns of 4 queries. A step is 16 blocks, of which each lane of a quad takes a piece of 4.
#include "lattice/_cuda/codebook.cuh"

constexpr int TILE_QUERIES = 4, STEP_BLOCKS = 16, LARGEST_DIGITS = 0x7f7f;
enum Metric { DOT, SQEUCLIDEAN, COSINE };

struct alignas(16) Pair { Octet at[2]; };

// What a lane reads at once are the digits of two of its piece's blocks.
struct StepDigits { Pair of[2][32]; };

struct alignas(16) QueryTerms {
  i64 offset;  // its integers' product with the coordinates' offsets
  float weight, slack;  // as merits.cuh's bounds take them
  double unit;  // of the bounds
  double exact_weight;
  double square;  // its length's, or NaN if it is not finite
  i64 is_flat;  // All rows have the merit 0.
};
constexpr int QUERY_TERMS_BYTES = 48;
static_assert(sizeof(QueryTerms) == QUERY_TERMS_BYTES);

// That of the coordinates which a thread takes when a multiple of 8 threads take them in turn.
DEVICE int lane_offset() {
  u64 offsets = 0;
#pragma unroll
  for (int k = 0; k < 8; ++k) offsets |= u64(offset_of(k)) << 8 * k;
  return offsets >> threadIdx.x % 8 * 8 & 255;
}

struct QueriesArgs {
  StepDigits* digits;  // [tiles, steps]
  QueryTerms* terms;
  i64 queries;
  i64 steps;
};
