// The products of a few coded rows, given as queries, with many. Their integers' sums are exact.
#include "lattice/_cuda/row_tiles.cuh"

struct CodedProductsArgs {
  RowTilesArgs tiles;
  QueriesArgs source;
  const float* query_scales;
  const float* row_scales;
  float* products;  // [queries, rows]
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    coded_products(const __grid_constant__ CodedProductsArgs args) {
  RowTiles tiles = {args.tiles, args.source};
  tiles.start();
#pragma unroll 1
  for (; tiles.has_group(); tiles.group += tiles.stride) {
    const i64 first = tiles.top() + lane() / 4, rows = args.tiles.rows;
    float scales[2 * ROW_TILES];
#pragma unroll
    for (int k = 0; k < 2 * ROW_TILES; ++k) scales[k] = args.row_scales[min(first + 8 * k, rows - 1)];
    Sums sums = {};
    tiles.add_group(sums);
#pragma unroll
    for (int tile = 0; tile < COLUMN_TILES; ++tile) {
      const u32 query = tiles.query(tile);
      if (query >= args.source.queries) continue;
      const u32 offset = args.source.terms[query].offset;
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
