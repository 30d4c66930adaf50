// Products with the sparse sign matrix, whose columns have one entry in each band. None uses float atomics.
#include "sketch/_cuda/pieces.cuh"

struct SparseArgs {
  MatrixArgs matrix;
  VectorsArgs vectors;
  PiecesArgs pieces;
  i64 slots;  // in a warp's shared memory; a multiple of 4
  i64 blocks;
};

constexpr int MOST_BANDS = 8, AHEAD = 4;

using Sums = Run<Real, TOGETHER>;  // a row's, for the vectors that are taken together

// A warp's sums for a window of a band's rows, in shared memory. Each lane takes a column.
// A short band is kept in several copies, so that fewer lanes meet at a slot.
struct Window {
  Sums* sums;
  int top, height, copies;  // within the band

  // The lanes that have the same slot take turns, lowest first.
  DEVICE void add(u32 row, bool present, const Sums& terms, bool negated) const {
    present &= row - top < height;
    const u32 slot = row - top + (lane() & copies - 1) * height;
    u32 peers = __ballot_sync(ALL_LANES, present);
    // A vote for each bit is faster than __match_any_sync, whose time grows with the number of distinct values.
#pragma unroll
    for (int bit = 0; bit < SLOT_BITS; ++bit)
      peers &= __ballot_sync(ALL_LANES, slot >> bit & 1) ^ (slot >> bit & 1) - 1;
    const u32 rank = present ? __popc(peers << 31 - lane()) : 0;
    for (u32 now = 1, last = __reduce_max_sync(ALL_LANES, rank); now <= last; ++now) {
      if (now == rank) {
        Sums sum = sums[slot];
#pragma unroll
        for (int k = 0; k < TOGETHER; ++k) sum.at[k] += negated ? -terms.at[k] : terms.at[k];
        sums[slot] = sum;
      }
      __syncwarp();
    }
  }

  DEVICE void merge_copies(Sums* target) const {
    for (int row = lane(); row < height; row += 32) {
      Sums sum = sums[row];
      for (int copy = 1; copy < copies; ++copy)
#pragma unroll
        for (int k = 0; k < TOGETHER; ++k) sum.at[k] += sums[row + copy * height].at[k];
      target[row] = sum;
    }
  }
};

DEVICE void project_columns(const SparseArgs& args, const Window& window, int band, i64 vector, i64 first, i64 end) {
  const Band rows(args.matrix, band);
  const Element* sources[TOGETHER];
#pragma unroll
  for (int k = 0; k < TOGETHER; ++k)
    sources[k] = args.vectors.source + first + lane() +
                 min(vector + k, args.vectors.vectors - 1) * args.vectors.source_stride;
  u64 state = word(key_of(args.matrix, SPARSE_SIGN), band) + counted(args.matrix.offset + first + lane());
  for (i64 left = end - first; left > 0; left -= 32 * AHEAD) {
    const int own = min(left, i64(32 * AHEAD)) - lane();
    Element numbers[AHEAD][TOGETHER];
#pragma unroll
    for (int k = 0; k < TOGETHER; sources[k++] += 32 * AHEAD)
#pragma unroll
      for (int step = 0; step < AHEAD; ++step) numbers[step][k] = 32 * step < own ? sources[k][32 * step] : Element{};
#pragma unroll
    for (int step = 0; step < AHEAD; ++step, state += 32 * GOLDEN) {
      const u64 bits = mixed(state);
      Sums terms;
#pragma unroll
      for (int k = 0; k < TOGETHER; ++k) terms.at[k] = widened(numbers[step][k]);
      window.add(rows.row_of(bits), 32 * step < own, terms, bits & 1);
    }
  }
}

extern "C" __global__ void __launch_bounds__(768, 1) project_sparse(const __grid_constant__ SparseArgs args) {
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, bands = args.matrix.bands, slots = args.slots;
  const int windows = (args.matrix.sketch_dim - 1) / bands / slots + 1, per_piece = bands * windows;
  const i64 jobs = ((args.vectors.vectors - 1) / TOGETHER + 1) * args.pieces.pieces * per_piece;
  Sums* sums = reinterpret_cast<Sums*>(shared_memory()) + warp * slots;
  // The bands of a piece go to neighbouring warps, which share its reads in their cache.
  for (i64 job = blockIdx.x * warps + warp; job < jobs; job += args.blocks * warps) {
    const i64 group = job / per_piece / args.pieces.pieces, vector = group * TOGETHER;
    const int part = job % per_piece, piece = job / per_piece % args.pieces.pieces;
    const Band band(args.matrix, part % bands);
    const int top = part / bands * slots, height = min(band.height - top, slots);
    if (height <= 0) continue;
    const Window window = {sums, top, height, min(32, 1 << 31 - __clz(slots / height))};
    __syncwarp();
    for (int slot = lane(); slot < slots; slot += 32) sums[slot] = {};
    const i64 first = piece * args.pieces.span * (32 * AHEAD);
    const i64 end = min(first + args.pieces.span * (32 * AHEAD), args.matrix.width);
    __syncwarp();
    project_columns(args, window, part % bands, vector, first, end);

    const Sums* totals = sums;
    if (args.pieces.pieces == 1) {
      window.merge_copies(sums);
    } else {
      const Piece own = {args.pieces, group * per_piece + part, piece, slots * TOGETHER};
      window.merge_copies(reinterpret_cast<Sums*>(own.own_sums()));
      if (!(totals = reinterpret_cast<const Sums*>(own.totals()))) continue;
    }
    Element* y = args.vectors.target + vector * args.matrix.sketch_dim + band.top + top;
    for (int row = lane(); row < height; row += 32) {
      const Sums total = totals[row];
#pragma unroll
      for (int k = 0; k < TOGETHER; ++k)
        if (vector + k < args.vectors.vectors)
          round_to(y[k * args.matrix.sketch_dim + row], total.at[k] * Real(args.matrix.scale));
    }
  }
}

// A thread takes one column for `span` vectors, in blocks of 256.
extern "C" __global__ void __launch_bounds__(256) lift_sparse(const __grid_constant__ SparseArgs args) {
  struct Stream { u64 key; Band band; };
  Stream* streams = reinterpret_cast<Stream*>(shared_memory());
  const int bands = args.matrix.bands;
  if (threadIdx.x < bands)
    streams[threadIdx.x] = {word(key_of(args.matrix, SPARSE_SIGN), threadIdx.x), Band(args.matrix, threadIdx.x)};
  __syncthreads();
  const u32 across = (args.matrix.width - 1) / 256 + 1;
  const i64 column = i64(blockIdx.x % across) * 256 + threadIdx.x, first = blockIdx.x / across * args.pieces.span;
  if (column >= args.matrix.width) return;
  int rows[MOST_BANDS];
  Real entries[MOST_BANDS];
#pragma unroll
  for (int band = 0; band < MOST_BANDS; ++band)
    if (band < bands) {
      const u64 bits = word(streams[band].key, args.matrix.offset + column);
      rows[band] = streams[band].band.top + streams[band].band.row_of(bits);
      entries[band] = bits & 1 ? -Real(args.matrix.scale) : Real(args.matrix.scale);
    }
  for (i64 vector = first; vector < min(first + args.pieces.span, args.vectors.vectors); ++vector) {
    const Element* y = args.vectors.source + vector * args.vectors.source_stride;
    Real sum = 0;
#pragma unroll
    for (int band = 0; band < MOST_BANDS; ++band)
      if (band < bands) sum += entries[band] * widened(y[rows[band]]);
    round_to(args.vectors.target[vector * args.matrix.width + column], sum);
  }
}
