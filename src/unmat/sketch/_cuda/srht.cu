// SRHT, a block of 1,024 columns at a time by one warp. Sylvester's matrix is a Kronecker product, so within a
// block each of its rows is +- a row of the block's own matrix, and the rows of a band all take different ones.
// A warp therefore keeps a sum for each of a band's 1,024 strata in its registers, and samples only at the end.
// A row's bits above the lowest ten give the sign. Those of the band's number are the same for all its rows, so the
// `bands` blocks of a group are added up before one transform. The rest are random, and change from group to group.
#include "_core/_cuda/butterflies.cuh"
#include "sketch/_cuda/pieces.cuh"

struct HadamardArgs {
  MatrixArgs matrix;
  VectorsArgs vectors;
  PiecesArgs pieces;
  i64 shuffled_bits;
  i64 tabled;  // 0, or with one band the number of blocks, whose signs are then made once for all the vectors
  i64 blocks;
  i64 busy_warps;  // The others only help to fill shared memory.
};

constexpr int SHUFFLE_ROUNDS = 6, SHIFT_STREAM = 7, HIGH_STREAM = 8;
constexpr int MOST_TABLED = 64;

struct Shared {
  Real blocks[WARPS][PADDED_BLOCK];
  unsigned short shuffled[BLOCK];
  u32 signs[MOST_TABLED][2][32];  // of a block's columns, and of the strata within it
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

DEVICE void shuffle_rows(const HadamardArgs& args, u64 key) {
  const int low_bits = args.shuffled_bits / 2, low_mask = (1 << low_bits) - 1;
  const int high_mask = (1 << args.shuffled_bits - low_bits) - 1;
  // Each half has at most five bits, so the lanes hold a round's whole table.
  int tables[SHUFFLE_ROUNDS];
#pragma unroll
  for (int round = 0; round < SHUFFLE_ROUNDS; ++round) tables[round] = word(word(key, round + 1), lane());
  for (int row = threadIdx.x; row < BLOCK; row += 32 * WARPS) {
    int high = row >> low_bits & high_mask, low = row & low_mask;
#pragma unroll
    for (int round = 0; round < SHUFFLE_ROUNDS; round += 2) {
      high ^= __shfl_sync(ALL_LANES, tables[round], low) & high_mask;
      low ^= __shfl_sync(ALL_LANES, tables[round + 1], high) & low_mask;
    }
    shared().shuffled[row] = high << low_bits | low;
  }
}

DEVICE Real with_sign(Real x, u32 signs, int k) { return signs >> k & 1 ? -x : x; }

// A band's rows, as one warp sees them.
struct Strata {
  int band = -1, top, height, shift;
  u64 comb_key;
  i64 group;
  u32 signs;  // of the lane's comb, within that group

  DEVICE void choose(const HadamardArgs& args, u64 key, int wanted) {
    if (wanted == band) return;
    const Band rows(args.matrix, wanted);
    band = wanted, top = rows.top, height = rows.height, group = signs = 0;
    shift = word(word(key, SHIFT_STREAM), band) & (1 << args.shuffled_bits) - 1;
    const int stratum_bits = 10 + __popc(args.matrix.bands - 1);
    comb_key = word(key, HIGH_STREAM) + GOLDEN * (64 * (i64(band) * BLOCK + comb_start()) + stratum_bits);
  }

  DEVICE u32 signs_in(i64 wanted) {
    for (i64 changed = wanted ^ group; changed; changed &= changed - 1) signs ^= word(comb_key, __ffsll(changed) - 1);
    group = wanted;
    return signs;
  }

  DEVICE int place_of(int row) const { return padded(shared().shuffled[row] ^ shift); }
  DEVICE bool negates(i64 block) const { return __popc(band & u32(block)) & 1; }
};

// The signs of the columns of a lane's runs.
DEVICE u32 column_signs(u64 signs_key, i64 block) {
  const u32 of_32_columns = word(signs_key, 16 * block + lane() / 2) >> lane() % 2 * 32;
  u32 runs[4];
#pragma unroll
  for (int run = 0; run < 4; ++run) runs[run] = __shfl_sync(ALL_LANES, of_32_columns, 8 * run + lane() / 4);
  const u32 bytes = 0x40 + 0x11 * (lane() % 4);
  return __byte_perm(__byte_perm(runs[0], runs[1], bytes), __byte_perm(runs[2], runs[3], bytes), 0x5410);
}

// One warp's work on a range of a vector's blocks.
struct Worker {
  const HadamardArgs& args;
  const u64 key, signs_key;
  Real* const room;
  const int bands, band_bits;
  Strata strata;

  DEVICE explicit Worker(const HadamardArgs& args)
      : args(args), key(key_of(args.matrix, SRHT)), signs_key(word(key, 0)), room(shared().blocks[threadIdx.x / 32]),
        bands(args.matrix.bands), band_bits(__popc(bands - 1)) {}

  DEVICE Element* source(i64 vector) const { return args.vectors.source + vector * args.vectors.source_stride; }

  DEVICE u32* tabled(i64 block, int which) const { return shared().signs[u32(block) % MOST_TABLED][which] + lane(); }

  DEVICE void fill_table() {
    for (int own = threadIdx.x / 32; own < args.tabled; own += WARPS) {
      const i64 block = args.matrix.offset / BLOCK + own;
      strata.choose(args, key, 0);
      *tabled(block, 0) = column_signs(signs_key, block), *tabled(block, 1) = strata.signs_in(block);
    }
  }

  DEVICE u32 signs_of_columns(i64 block) const {
    return args.tabled ? *tabled(block, 0) : column_signs(signs_key, block);
  }

  DEVICE u32 signs_of_strata(i64 block) {
    return args.tabled ? *tabled(block, 1) : strata.signs_in(block >> band_bits);
  }

  DEVICE void project(i64 vector, int band, int piece, i64 first, int count) {
    const Row<Element> x = {source(vector), args.matrix.width};
    strata.choose(args, key, band);
    Butterflies<Real> sums = {}, own = {};
    Runs<Element> runs(x, first * BLOCK - args.matrix.offset);
    for (i64 block = first; count--; ++block) {
      const u32 signs = signs_of_columns(block) ^ -u32(strata.negates(block));
      const Real scale = args.matrix.scale;
#pragma unroll
      for (int k = 0; k < 32; ++k) own.at[k] += runs[k] * with_sign(scale, signs, k);
      if (count) runs = {x, (block + 1) * BLOCK - args.matrix.offset};
      if (count && u32(block + 1) & bands - 1) continue;
      own.all_levels();
      __syncwarp();
      own.write_runs(room);
      const u32 row_signs = signs_of_strata(block);
      __syncwarp();
      own.read_comb(room);
      own.all_levels();
#pragma unroll
      for (int k = 0; k < 32; ++k) sums.at[k] += with_sign(own.at[k], row_signs, k), own.at[k] = 0;
    }
    if (!Piece{args.pieces, vector * bands + band, piece, BLOCK}.complete(sums.at)) return;
    sums.write_comb(room);
    __syncwarp();
    Element* y = args.vectors.target + vector * args.matrix.sketch_dim + strata.top;
#pragma unroll 8
    for (int row = lane(); row < strata.height; row += 32) round_to(y[row], room[strata.place_of(row)]);
  }

  // Returns a band's part of y, scaled and spread over its strata.
  DEVICE Butterflies<Real> spread(const Element* y) const {
    Butterflies<Real> comb = {};
    __syncwarp();
    comb.write_runs(room);
    __syncwarp();
#pragma unroll 8
    for (int row = lane(); row < strata.height; row += 32)
      room[strata.place_of(row)] = widened(y[strata.top + row]) * Real(args.matrix.scale);
    __syncwarp();
    comb.read_comb(room);
    return comb;
  }

  DEVICE void lift(i64 vector, i64 first, int count) {
    const Row<Element> x = {args.vectors.target + vector * args.matrix.width, args.matrix.width};
    Butterflies<Real> given;
    for (i64 block = first; count--; ++block) {
      Butterflies<Real> own = {};
      for (int band = 0; band < bands; ++band) {
        strata.choose(args, key, band);
        if (bands > 1 || block == first) given = spread(source(vector));
        const u32 signs = signs_of_strata(block) ^ -u32(strata.negates(block));
#pragma unroll
        for (int k = 0; k < 32; ++k) own.at[k] += with_sign(given.at[k], signs, k);
      }
      own.all_levels();
      __syncwarp();
      own.write_comb(room);
      const u32 signs = signs_of_columns(block);
      __syncwarp();
      own.read_runs(room);
      own.all_levels();
#pragma unroll
      for (int k = 0; k < 32; ++k) own.at[k] = with_sign(own.at[k], signs, k);
      const i64 place = block * BLOCK - args.matrix.offset;
      const auto write = [&](bool plain) {
#pragma unroll
        for (int run = 0; run < 4; ++run) x.write<8>(place + 256 * run + 8 * lane(), own.at + 8 * run, plain);
      };
      if (x.is_plain(place, BLOCK)) write(true);
      else write(false);
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) multiply_srht(const __grid_constant__ HadamardArgs args) {
  Worker worker(args);
  shuffle_rows(args, worker.key);
  worker.fill_table();
  __syncthreads();
  const int warp = threadIdx.x / 32, pieces = args.pieces.pieces;
  if (warp >= args.busy_warps) return;
  // The bands of a piece go to neighbouring warps, which share its reads in their cache.
  const int band_bits = LIFTS ? 0 : worker.band_bits;
  const i64 jobs = args.vectors.vectors * pieces << band_bits;
  const i64 all_blocks = (args.matrix.offset + args.matrix.width - 1) / BLOCK + 1;
  for (i64 job = blockIdx.x * args.busy_warps + warp; job < jobs; job += args.blocks * args.busy_warps) {
    // There are few jobs if there are pieces.
    const i64 vector = pieces == 1 ? job >> band_bits : u32(job >> band_bits) / pieces;
    const int piece = (job >> band_bits) - vector * pieces;
    const i64 first = args.matrix.offset / BLOCK + piece * args.pieces.span;
    const int count = min(args.pieces.span, all_blocks - first);
    if (LIFTS) worker.lift(vector, first, count);
    else worker.project(vector, job & worker.bands - 1, piece, first, count);
  }
}
