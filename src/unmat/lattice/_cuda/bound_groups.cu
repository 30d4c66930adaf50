// For each query and each group of rows, an upper bound on the best merit in the group. No score is written.
// The bound allows for every rounding, so refine_groups.cu misses nothing. Where a float could not hold a term, it is
// infinite, which costs only time.
#include "_core/_cuda/topk.cuh"
#include "lattice/_cuda/merits.cuh"
#include "lattice/_cuda/row_tiles.cuh"

struct BoundGroupsArgs {
  RowTilesArgs tiles;
  QueriesArgs source;
  MeritArgs merits;
  u32* bounds;  // [queries, groups], as topk.cuh's merits
  double error;  // the most by which a sum can be off, in the bounds' unit
};

// A row that is not allowed has NaN for its margin, which fmaxf passes over.
struct RowTerms {
  float factor, margin, term;

  DEVICE static RowTerms of(const BoundGroupsArgs& args, const StoredRow& row) {
    const double exact_term = row.term(args.merits);
    const float factor = row.factor(args.merits), term = exact_term;
    if (!row.is_allowed) return {0, float(INF - INF), 0};
    const bool is_in_range = exact_term == 0 || (fabsf(term) > 0x1p-120f && fabsf(term) < 0x1p120f);
    if (!(is_in_range && fabsf(factor) < 0x1p90f)) return {0, float(INF), 0};
    return {factor, fabsf(factor) * float(args.error), term};
  }

  DEVICE RowTerms of_lane(int from) const {
    const auto theirs = [&](float own) { return __shfl_sync(ALL_LANES, own, from); };
    return {theirs(factor), theirs(margin), theirs(term)};
  }
};

// The queries' terms follow the codebook.
DEVICE QueryTerms* shared_terms() { return reinterpret_cast<QueryTerms*>(shared_memory() + sizeof(BankedCodebook)); }
DEVICE const QueryTerms& terms_of(int tile) { return shared_terms()[TILE_QUERIES * tile + lane() % 4]; }

DEVICE void write_bounds(const BoundGroupsArgs& args, const RowTiles& tiles, const Sums& sums, const StoredRow* rows) {
  float best[COLUMN_TILES], weights[COLUMN_TILES];
#pragma unroll
  for (int tile = 0; tile < COLUMN_TILES; ++tile) best[tile] = INF - INF, weights[tile] = terms_of(tile).weight;
#pragma unroll
  for (int half = 0; half < GROUP_ROWS / 32; ++half) {
    const RowTerms of_lanes = RowTerms::of(args, rows[half]);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const RowTerms row = of_lanes.of_lane(8 * k + lane() / 4);
#pragma unroll
      for (int tile = 0; tile < COLUMN_TILES; ++tile) {
        const int* digits = sums.at[2 * half + k / 2][tile][k % 2];
        const float product = fmaf(row.factor, float(digits[1] + (digits[0] >> 8)), row.margin);
        best[tile] = fmaxf(best[tile], fmaf(row.term, weights[tile], product));
      }
    }
  }
  float own = 0;  // of the tile that has the number of the lane's quad
#pragma unroll
  for (int tile = 0; tile < COLUMN_TILES; ++tile) {
#pragma unroll
    for (int by = 4; by < 32; by *= 2) best[tile] = fmaxf(best[tile], __shfl_xor_sync(ALL_LANES, best[tile], by));
    if (tile == lane() / 4) own = best[tile];
  }
  const u32 query = tiles.query(lane() / 4);
  if (lane() / 4 >= COLUMN_TILES || query >= args.source.queries) return;
  const float finite = fmaxf(own, -0x1p127f);
  const float bound = fmaf(fabsf(finite), 0x1p-20f, finite) + terms_of(lane() / 4).slack;
  args.bounds[query * args.tiles.groups + tiles.group] = own == own ? merit_of(bound) : NO_MERIT;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) bound_groups(const __grid_constant__ BoundGroupsArgs args) {
  RowTiles tiles = {args.tiles, args.source};
  tiles.start();
  if (threadIdx.x < TILE_QUERIES * COLUMN_TILES)
    shared_terms()[threadIdx.x] = args.source.terms[tiles.query(lane() / 4)];
  __syncthreads();
#pragma unroll 1
  for (; tiles.has_group(); tiles.group += tiles.stride) {
    const i64 row = tiles.top() + lane();
    const StoredRow rows[2] = {{args.merits, row, args.tiles.rows},
                               {args.merits, row + 32, ROW_TILES > 2 ? args.tiles.rows : 0}};
    Sums sums = {};
#pragma unroll
    for (int tile = 0; tile < COLUMN_TILES; ++tile) {
      const int offset = terms_of(tile).offset >> 10;
#pragma unroll
      for (int k = 0; k < 2 * ROW_TILES; ++k) sums.at[k / 2][tile][k % 2][1] = -offset;
    }
    tiles.add_group(sums);
    write_bounds(args, tiles, sums, rows);
  }
}
