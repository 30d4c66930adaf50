// Writes out a tile of a matrix, unscaled, for cuBLAS to multiply. A warp takes 32 x TURNS entries of one row.
#include "sketch/kernels/product.cuh"

struct EntriesTask {
  MatrixTask matrix;
  Element* tile;  // [rows, width]
  i64 top;
  i64 rows;
};

constexpr int WARPS = 8, TURNS = 16;

extern "C" __global__ void __launch_bounds__(32 * WARPS) write_entries(const __grid_constant__ EntriesTask task) {
  const int width = task.matrix.width, across = (width - 1) / (32 * TURNS) + 1;
  const int job = blockIdx.x * WARPS + threadIdx.x / 32;
  if (job / across >= task.rows) return;
  const int row = task.top + job / across, first = job % across * (32 * TURNS) + lane();
  const int side = KIND == GAUSSIAN ? 2 : KIND == RADEMACHER ? 8 : 1;
  const int stream = KIND == SPARSE_SIGN ? ((row + 1) * task.matrix.bands - 1) / task.matrix.sketch_dim : row / side;
  const Band band(task.matrix, KIND == SPARSE_SIGN ? stream : 0);
  const u64 key = word(key_of(task.matrix, KIND), stream);
#pragma unroll 4
  for (int at = first; at < min(first + 32 * TURNS, width); at += 32) {
    const u64 column = task.matrix.offset + at, bits = word(key, column / side);
    const u32 field = bits >> 64 / (side * side) * (side * (column % side) + row % side);
    float entry = field & 1 ? -1 : 1;
#ifdef QUANTILES
    entry = widened(reinterpret_cast<const Half*>(&NORMAL_SIZES)[field & 0x7fff]) * (field & 0x8000 ? -1 : 1);
#endif
    if (KIND == SPARSE_SIGN && band.top + band.row_of(bits) != row) entry = 0;
    round_to(task.tile[job / across * width + at], Real(entry));
  }
}
