// Copies matrices whose columns are contiguous into ones whose rows are. One block of 256 threads
// turns a 32 x 32 tile, so that both its reads and its writes are coalesced. WORD is an element.
#include "_runtime/ptx/common.cuh"

struct TransposeArgs {
  const WORD* source;
  WORD* target;
  i64 batch_stride;
  i64 col_stride;
  i64 rows;
  i64 cols;
};

extern "C" __global__ void __launch_bounds__(256) transpose(const __grid_constant__ TransposeArgs args) {
  // 33 columns: the extra one keeps a warp's reads down the tile in different banks.
  WORD(*tile)[33] = reinterpret_cast<WORD(*)[33]>(shared_memory());
  const u32 down = (args.rows + 31) / 32, across = (args.cols + 31) / 32;
  const i64 first_row = blockIdx.x % down * 32, first_col = blockIdx.x / down % across * 32;
  const i64 matrix = blockIdx.x / down / across;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const WORD* source = args.source + matrix * args.batch_stride + first_row + lane;
  WORD* target = args.target + matrix * args.rows * args.cols + first_col + lane;

  WORD loaded[4] = {};
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const i64 col = first_col + warp + 8 * k;
    if (col < args.cols && first_row + lane < args.rows) loaded[k] = source[col * args.col_stride];
  }
#pragma unroll
  for (int k = 0; k < 4; ++k) tile[warp + 8 * k][lane] = loaded[k];
  __syncthreads();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const i64 row = first_row + warp + 8 * k;
    if (row < args.rows && first_col + lane < args.cols) target[row * args.cols] = tile[lane][warp + 8 * k];
  }
}
