// The products of a few coded rows, given as queries, with many. Their integers' sums are exact.
#include "lattice/_cuda/sweep.cuh"

constexpr int SHARED_BYTES = 32 * 1024;
static_assert(sizeof(BankedCodebook) == SHARED_BYTES);

struct CodedProductsArgs {
  SweepArgs sweep;
  const float* query_scales;
  const float* row_scales;
  float* products;  // [queries, rows]
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    coded_products(const __grid_constant__ CodedProductsArgs args) {
  const QueriesArgs& source = args.sweep.source;
  Sweep sweep = {args.sweep};
  sweep.start();
#pragma unroll 1
  for (; sweep.has_group(); sweep.group += sweep.stride) {
    const i64 first = sweep.top() + lane() / 4, rows = args.sweep.matrix.rows;
    float scales[2 * ROW_TILES];
#pragma unroll
    for (int k = 0; k < 2 * ROW_TILES; ++k) scales[k] = args.row_scales[min(first + 8 * k, rows - 1)];
    Sums sums = {};
    sweep.add_group(sums);
#pragma unroll
    for (int tile = 0; tile < COLUMN_TILES; ++tile) {
      const u32 query = sweep.first_query() + TILE_QUERIES * tile + lane() % 4;
      if (query >= source.queries) continue;
      const u32 offset = source.terms[query].offset;
      const float scale = args.query_scales[query];
#pragma unroll
      for (int k = 0; k < 2 * ROW_TILES; ++k) {
        const int* digits = sums.at[k / 2][tile][k % 2];
        const int whole = 4 * (256 * u32(digits[1]) + u32(digits[0])) - offset;  // Only the terms can overflow.
        if (first + 8 * k < rows) args.products[query * rows + first + 8 * k] = float(whole) * scale * scales[k];
      }
    }
  }
}
