// Writes out a tile of a matrix, unscaled, for cuBLAS to multiply. A warp takes 32 x ITEMS entries of one row.
#include "sketch/_cuda/product.cuh"

struct EntriesArgs {
  MatrixArgs matrix;
  Element* tile;  // [rows, width]
  i64 top;
  i64 rows;
};

constexpr int WARPS = 8, ITEMS = 16;

extern "C" __global__ void __launch_bounds__(32 * WARPS) write_entries(const __grid_constant__ EntriesArgs args) {
  const int width = args.matrix.width, across = (width - 1) / (32 * ITEMS) + 1;
  const int job = blockIdx.x * WARPS + threadIdx.x / 32;
  if (job / across >= args.rows) return;
  const int row = args.top + job / across, first = job % across * (32 * ITEMS) + lane();
  const int side = KIND == GAUSSIAN ? 2 : KIND == RADEMACHER ? 8 : 1;
  const int stream = KIND == SPARSE_SIGN ? ((row + 1) * args.matrix.bands - 1) / args.matrix.sketch_dim : row / side;
  const Band band(args.matrix, KIND == SPARSE_SIGN ? stream : 0);
  const u64 key = word(key_of(args.matrix, KIND), stream);
#pragma unroll 4
  for (int at = first; at < min(first + 32 * ITEMS, width); at += 32) {
    const u64 column = args.matrix.offset + at, bits = word(key, column / side);
    const u32 field = bits >> 64 / (side * side) * (side * (column % side) + row % side);
    float entry = field & 1 ? -1 : 1;
#ifdef QUANTILES
    entry = widened(reinterpret_cast<const Half*>(&NORMAL_SIZES)[field & 0x7fff]) * (field & 0x8000 ? -1 : 1);
#endif
    if (KIND == SPARSE_SIGN && band.top + band.row_of(bits) != row) entry = 0;
    round_to(args.tile[job / across * width + at], Real(entry));
  }
}
