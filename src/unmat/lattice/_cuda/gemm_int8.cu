// y = x Wᵀ for a few vectors, straight from the codes. Reading those once is the ceiling.
// The levels add up to one byte a weight, which the Tensor Cores multiply by the digits of x. The sums are integers,
// so they are exact: the result is the same whatever the order, the launch shape or the rest of the batch.
// A block takes some rows and a batch of vectors. An item is ROW_TILES x 16 rows by a step of 4 pieces, one for each
// lane of a quad, and the warps take items in turn, so that together they read the block's codes from first to last.
#include "lattice/_cuda/banked_codebook.cuh"

constexpr int WARPS = THREADS / 32;
#include "lattice/_cuda/converter.cuh"

constexpr int GROUP_ROWS = 16 * ROW_TILES;

struct MultiplyArgs {
  VectorsArgs source;  // It has no digits if the block makes its OWN_DIGITS.
  MatricesArgs matrices;
  const u8* first_codes;
  const u8* second_codes;
  const u8* third_codes;
  i64 span;  // rows for a block
  i64 batches;
  i64 columns;
  i64 batch_bytes;
  i64 lead;  // bytes that the block asks L2 for before it starts
};

// The sums, [columns, span + 4], the rows' terms, and any digits and their stage follow it.
struct Shared {
  BankedCodebook codebook;
  union {
    Summary summaries[4];  // of OWN_DIGITS
    VectorTerms terms[16];
  };
  int places[16];
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
DEVICE int* shared_sums() { return reinterpret_cast<int*>(&shared() + 1); }

// What the block has to do.
struct Part {
  const MatrixArgs* matrix;
  i64 top, stored_top, first_vector;
  const u8* codes;
  int rows, groups, vectors, pieces, steps, row_bytes, sums_stride, batch;
  int stagger;  // If STAGGERED, blocks start at different steps, so that they do not all ask L2 for the same digits.
  int more_groups, more_steps;  // from a warp's item to its next

  DEVICE explicit Part(const MultiplyArgs& args) {
    const u32 batches = OWN_DIGITS && !EXPERTS ? 1 : args.batches, per_batch = args.columns / DIGITS;
    const u32 row_block = blockIdx.x / batches, which = matrix_of(args.matrices, row_block);
    batch = blockIdx.x - row_block * batches, matrix = &args.matrices.first + which;
    top = stored_top = (row_block - matrix->first_block) * args.span, first_vector = i64(batch) * per_batch;
    rows = min(args.span, matrix->rows - top), groups = (rows - 1) / GROUP_ROWS + 1;
    vectors = min(i64(per_batch), args.source.vectors - first_vector);
    pieces = u32(args.source.rotation.width) / (8 * PIECE), steps = (pieces + 3) / 4;
    row_bytes = pieces * PIECE * BITS, codes = (&args.first_codes)[which] + top * row_bytes;
    sums_stride = args.span + 4;  // keeps the columns of a quad in different banks
    stagger = blockIdx.x * WARPS % u32(steps);
    more_groups = WARPS / u32(steps), more_steps = WARPS - more_groups * steps;
  }

  DEVICE void move_to(u32 expert) {
    stored_top += expert * matrix->rows, codes += expert * matrix->rows * row_bytes;
    keep_in_register(codes);  // Else each read adds the terms up again, and is too long to start before the products.
  }

  // Past the end it repeats the last row, whose sums are dropped, or the last piece, whose digits are zeros.
  DEVICE const u8* address(int row, int piece) const {
    return codes + (u32(min(row, rows - 1)) * u32(row_bytes) + u32(min(piece, pieces - 1)) * u32(sizeof(Piece)));
  }
};

struct Item {
  int group, step;

  DEVICE explicit Item(const Part& part) {
    const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    group = warp / part.steps, step = warp - group * part.steps;
  }

  DEVICE int column(const Part& part) const {
    if (!STAGGERED) return step;
    return step + part.stagger - (step + part.stagger >= part.steps ? part.steps : 0);
  }

  DEVICE void advance(const Part& part) {
    group += part.more_groups, step += part.more_steps;
    if (step >= part.steps) step -= part.steps, ++group;
  }
};

// A lane's share of an item.
struct Operands {
  Piece codes[2 * ROW_TILES];
  Pair digits[COLUMN_TILES][PAIRS];

  DEVICE void read_digits(Digits from, int step) {
#pragma unroll
    for (int tile = 0; tile < COLUMN_TILES; ++tile)
#pragma unroll
      for (int pair = 0; pair < PAIRS; ++pair)
        digits[tile][pair] = from.of(step, pair, min(8 * tile + lane() / 4, from.columns - 1), lane() % 4);
  }

  DEVICE void read_codes(const Part& part, Item item) {
#pragma unroll
    for (int k = 0; k < 2 * ROW_TILES; ++k)
      codes[k].read(part.address(item.group * GROUP_ROWS + 8 * k + lane() / 4, 4 * item.column(part) + lane() % 4));
  }
};

struct Sums {
  int at[ROW_TILES][COLUMN_TILES][4] = {};

  DEVICE void add(const Operands& operands) {
#pragma unroll
    for (int block = 0; block < PIECE; ++block)
#pragma unroll
      for (int down = 0; down < ROW_TILES; ++down) {
        const Octet upper = operands.codes[2 * down].weights(block);
        const Octet lower = operands.codes[2 * down + 1].weights(block);
#pragma unroll
        for (int across = 0; across < COLUMN_TILES; ++across)
          mma_int8(at[down][across], upper, lower, operands.digits[across][block / 2].at[block % 2]);
      }
  }

  DEVICE void hand_over(const Part& part, int group) {
#pragma unroll
    for (int across = 0; across < COLUMN_TILES; ++across) {
      const int column = 8 * across + lane() % 4 * 2;
      int* sums = shared_sums() + column * part.sums_stride + group * GROUP_ROWS + lane() / 4;
      if (column < DIGITS * part.vectors)
#pragma unroll
        for (int k = 0; k < 4 * ROW_TILES; ++k)
          atomicAdd(sums + k % 2 * part.sums_stride + k / 2 * 8, at[k / 4][across][k % 4]);
    }
    *this = {};
  }
};

// Gives memory something to do while the digits are made. Too much would hold up the reads of x.
DEVICE void prefetch(const Part& part, u32 lead) {
  const u32 share = lead / WARPS, first = share * (threadIdx.x / 32), end = part.rows * part.row_bytes & ~15;
  if (lane() == 0 && share && first < end) prefetch_l2(part.codes + first, min(share, end - first));
}

// What a row's sums are multiplied by, and what is added.
struct alignas(8) RowTerms { float scale, bias; };

struct StoredTerms {
  float scale = 0;
  Element bias = {};

  DEVICE void read(const Part& part, int row) {
    if (row >= part.rows) return;
    scale = part.matrix->scales[part.stored_top + row];
    if (part.matrix->bias) bias = part.matrix->bias[part.stored_top + row];
  }
};

// `stored` is that of the thread's first row, read long ago.
DEVICE void write_products(const MultiplyArgs& args, const Part& part, RowTerms* terms, StoredTerms stored) {
#pragma unroll 1
  for (int row = threadIdx.x; row < part.rows; row += THREADS, stored.read(part, row))
    terms[row] = {stored.scale, widened(stored.bias)};
  __syncthreads();
#pragma unroll 4
  for (u32 at = threadIdx.x; at < part.vectors * part.rows; at += THREADS) {
    const u32 vector = at / part.rows, row = at - vector * part.rows;
    const VectorTerms own =
        OWN_DIGITS ? shared().summaries[vector].terms(args.source.rotation) : shared().terms[vector];
    const i64 place = OWN_DIGITS ? part.first_vector + vector : shared().places[vector];
    const int* sums = shared_sums() + DIGITS * vector * part.sums_stride + row;
    const float product = own.product(sums, part.sums_stride, terms[row].scale, terms[row].bias);
    if (place >= 0) round_to(part.matrix->y[place * part.matrix->rows + part.top + row], product);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) lattice_gemm_int8(const __grid_constant__ MultiplyArgs args) {
  const VectorsArgs& source = args.source;
  pdl_launch_dependents();
  const Codewords codewords;
  Part part(args);
  const int sums_count = args.columns * part.sums_stride;
  RowTerms* terms = reinterpret_cast<RowTerms*>(shared_sums() + sums_count);
  const Digits digits = {OWN_DIGITS ? reinterpret_cast<char*>(terms + args.span)
                                    : source.digits + part.batch * args.batch_bytes, int(args.columns)};
  if (!EXPERTS) prefetch(part, args.lead);
#pragma unroll 1
  for (int at = threadIdx.x; at < sums_count / 4; at += THREADS) reinterpret_cast<Run<int, 4>*>(shared_sums())[at] = {};
  if (threadIdx.x < 4) shared().summaries[threadIdx.x] = {};
  __syncthreads();
  pdl_wait();
  if (EXPERTS && !OWN_DIGITS && source.places && part.batch >= *source.used_batches) return;
  const u32 expert = EXPERTS ? expert_of(source, part.batch) : 0;

  Item now(part), ahead = now;
  Operands ring[DEPTH];
  StoredTerms stored;
  const auto refill = [&](Operands& operands) {
    if (ahead.group < part.groups) {
      operands.read_codes(part, ahead);
      if (!OWN_DIGITS) operands.read_digits(digits, ahead.column(part));
    }
    ahead.advance(part);
  };
  const auto start = [&] {
    part.move_to(expert);
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) refill(ring[k]);
    stored.read(part, threadIdx.x);
    codewords.share();
  };
  if (OWN_DIGITS) {
    float* stage = reinterpret_cast<float*>(digits.bytes + args.batch_bytes);
    const Element* x = source.x + (EXPERTS ? part.batch / u32(source.repeats) * source.x_stride : 0);
    const Converter converter = {source, x, part.vectors, stage, shared().summaries};
    converter.mix_runs();
    start();  // Any earlier, the reads of x would queue behind those of the codes.
    converter.mix_segments();
    converter.write(digits, 0, ~0u);
  } else {
    const u32 vector = part.first_vector + min(int(threadIdx.x), part.vectors - 1);
    const VectorTerms own = source.terms[vector];
    const int place = place_of(source, vector);
    start();
    if (threadIdx.x < part.vectors) shared().terms[threadIdx.x] = own, shared().places[threadIdx.x] = place;
    __syncthreads();
  }

  Sums sums;
  while (now.group < part.groups) {
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      if (now.group >= part.groups) break;
      if (OWN_DIGITS) ring[k].read_digits(digits, now.column(part));
      sums.add(ring[k]);
      refill(ring[k]);
      const int group = now.group;
      now.advance(part);
      if (now.group != group) sums.hand_over(part, group);
    }
  }
  write_products(args, part, terms, stored);
}
