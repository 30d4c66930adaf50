// Turns float cosines between queries and coded rows into distances, as reference.py's `from_cosines` does.
// Where 1 - cos has cancelled, the cosine is summed again from the codes, in doubles. A thread takes a row.
#include "lattice/_cuda/codebook.cuh"

constexpr int THREADS = 128, QUERIES = 8;  // of a block

struct CosinesArgs {
  const float* cosines;  // [queries, rows]
  float* distances;
  const double* rotated;  // the queries at length 1: [queries, 8 * blocks]
  const double* query_lengths;
  const u8* codes;
  const float* scales;
  const double* row_lengths;
  i64 queries;
  i64 rows;
  i64 blocks;
  i64 is_cosine;
  double cancellation;
};

DEVICE double exact_cosine(const CosinesArgs& args, i64 query, i64 row) {
  const u8* codes = args.codes + row * args.blocks * BITS;
  const double* x = args.rotated + query * args.blocks * 8;
  double sum = 0;
  for (i64 block = 0; block < args.blocks; ++block, codes += BITS, x += 8) {
    const Octet bytes = bytes_of([&](int level) { return CODEWORDS[codes[level]]; });
#pragma unroll
    for (int k = 0; k < 8; ++k)
      sum += x[k] * (4 * int((k < 4 ? bytes.first : bytes.second) >> k % 4 * 8 & 255) - offset_of(k));
  }
  return args.row_lengths[row] == 0 ? 0 : sum * args.scales[row] / args.row_lengths[row];
}

extern "C" __global__ void __launch_bounds__(THREADS) distances_from_cosines(const __grid_constant__ CosinesArgs args) {
  const u32 across = (args.rows - 1) / THREADS + 1;
  const i64 row = i64(blockIdx.x % across) * THREADS + threadIdx.x, first = i64(blockIdx.x / across) * QUERIES;
  if (row >= args.rows) return;
  const double row_length = args.is_cosine ? 1 : args.row_lengths[row];
  for (i64 query = first; query < min(first + QUERIES, args.queries); ++query) {
    const double query_length = args.is_cosine ? 1 : args.query_lengths[query];
    // Over the longer of the two, no square leaves float's range.
    const float cosine = args.cosines[query * args.rows + row], longer = fmaxf(query_length, row_length);
    const float u = float(query_length) / longer, v = float(row_length) / longer;
    const float square = (u - v) * (u - v) + 2 * u * v * (1 - cosine);
    float distance = args.is_cosine ? 1 - cosine : longer * sqrtf(square);
    if (!(square >= float(args.cancellation) * (u * u + v * v)) && cosine == cosine) {
      const double apart = fmax(1 - exact_cosine(args, query, row), 0.0), gap = query_length - row_length;
      distance = args.is_cosine ? apart : sqrt(gap * gap + 2 * query_length * row_length * apart);
    }
    args.distances[query * args.rows + row] = distance;
  }
}
