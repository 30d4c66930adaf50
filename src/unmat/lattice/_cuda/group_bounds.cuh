// From the sums of a group's rows to an upper bound, for each query, on the best merit among them.
#include "lattice/_cuda/merits.cuh"
#include "lattice/_cuda/sweep.cuh"

struct BoundGroupsArgs {
  SweepArgs sweep;
  MeritArgs merits;
  u32* bounds;  // [queries, groups]
};

// It follows the codebook in shared memory. A lane's query of each tile comes in one line, which padding keeps out of
// the other lines' banks.
struct alignas(16) BatchTerms {
  static constexpr int LINE = (COLUMN_TILES + 3) / 4 * 4 + 4;
  int first_sums[TILE_QUERIES][LINE];
  float weights[TILE_QUERIES][LINE], slacks[TILE_QUERIES][LINE];

  DEVICE static BatchTerms& shared() {
    return *reinterpret_cast<BatchTerms*>(shared_memory() + sizeof(BankedCodebook));
  }

  // A barrier must follow.
  DEVICE void fill(const Sweep& sweep) {
    if (threadIdx.x >= TILE_QUERIES * COLUMN_TILES) return;
    const QueryTerms& own = sweep.args.source.terms[sweep.first_query() + threadIdx.x];
    const int line = threadIdx.x % TILE_QUERIES, tile = threadIdx.x / TILE_QUERIES;
    first_sums[line][tile] = first_sum(own), weights[line][tile] = own.weight, slacks[line][tile] = own.slack;
  }

  DEVICE Sums start() const {
    Sums sums = {};
#pragma unroll
    for (int tile = 0; tile < COLUMN_TILES; ++tile)
#pragma unroll
      for (int k = 0; k < 2 * ROW_TILES; ++k) sums.at[k / 2][tile][k % 2][1] = first_sums[lane() % 4][tile];
    return sums;
  }
};
constexpr int DIGITS_AT = 33 * 1024;  // or the end, for a kernel that keeps none there
static_assert(sizeof(BankedCodebook) + sizeof(BatchTerms) <= DIGITS_AT);

struct GroupBounds {
  float best[COLUMN_TILES];

  DEVICE GroupBounds() {
#pragma unroll
    for (float& raised : best) raised = INF - INF;
  }

  // Takes the strip's tile `down`, whose rows' terms are those of the 16 lanes from `first_lane` on.
  DEVICE void include(const Sums& sums, int down, RowTerms of_lanes, int first_lane) {
    const RowTerms rows[2] = {of_lanes.of_lane(first_lane + lane() / 4), of_lanes.of_lane(first_lane + 8 + lane() / 4)};
#pragma unroll
    for (int tile = 0; tile < COLUMN_TILES; ++tile) {
      const float weight = BatchTerms::shared().weights[lane() % 4][tile];
#pragma unroll
      for (int k = 0; k < 2; ++k)
        best[tile] = fmaxf(best[tile], rows[k].raised_merit(joined(sums.at[down][tile][k]), weight));
    }
  }

  // Each quad ends with one of each 8 tiles: three times it keeps half of them, and gives the rest away.
  DEVICE void write(const BoundGroupsArgs& args, const Sweep& sweep) {
#pragma unroll
    for (int first = 0; first < COLUMN_TILES; first += 8) {
      float own[8];
#pragma unroll
      for (int k = 0; k < 8; ++k) own[k] = best[min(first + k, COLUMN_TILES - 1)];
#pragma unroll
      for (int half = 4; half > 0; half /= 2)
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          if (k >= half) continue;
          const bool is_upper = lane() & 4 * half;
          const float lower = own[k], upper = own[k + half];
          own[k] = fmaxf(is_upper ? upper : lower, __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, 4 * half));
        }
      const u32 tile = first + lane() / 4, query = sweep.first_query() + TILE_QUERIES * first + lane();
      if (tile < COLUMN_TILES && query < args.sweep.source.queries)
        args.bounds[query * args.sweep.matrix.groups + sweep.group] =
            bound_of(own[0], BatchTerms::shared().slacks[lane() % 4][tile]);
    }
  }
};
