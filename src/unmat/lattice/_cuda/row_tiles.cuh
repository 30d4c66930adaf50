// The exact integer products of rows with tiles of queries. A warp takes a strip of ROW_TILES x 16 rows, decodes each
// block of them once, straight into the Tensor Cores, and has their sums in registers for the kernel to finish.
#include "_runtime/ptx/streaming.cuh"
#include "lattice/_cuda/banked_codebook.cuh"
#include "lattice/_cuda/queries.cuh"

constexpr int WARPS = THREADS / 32, STRIP_ROWS = 16 * ROW_TILES;
static_assert(2048 % THREADS == 0);  // for Codewords

struct CodesArgs {
  const u8* codes;
  i64 rows;
  i64 blocks;  // of a row
  i64 first_row;
  i64 groups;  // of rows, from that one on. Past the matrix's end they repeat its last row.
};

// Lane l has rows 16 r + l / 4 and that + 8 of its strip, with query l % 4 of each tile: the low digit, then the high.
struct Sums { int at[ROW_TILES][COLUMN_TILES][2][2]; };

// A lane's codes for one step of a strip, which it reads a step ahead.
struct StripReader {
  const CodesArgs& args;
  const u32 steps, row_bytes = args.blocks * BITS;
  Piece coming[2 * ROW_TILES];

  // Past a row's end it repeats the last piece, whose digits are zeros.
  DEVICE void read(i64 top, u32 step) {
    const i64 first = min(top, args.rows - 1);
    const u32 last = min(args.rows - 1 - first, i64(STRIP_ROWS));
    const u8* codes = args.codes + first * row_bytes;
    const u32 place = min(u32(sizeof(Piece)) * (4 * step + lane() % 4), row_bytes - u32(sizeof(Piece)));
#pragma unroll
    for (u32 k = 0; k < 2 * ROW_TILES; ++k) {
      const u8* piece = codes + (min(8 * k + lane() / 4, last) * row_bytes + place);
#if BITS == 4
      read_once(coming[k].words, piece);
#else
      coming[k].read(piece);
#endif
    }
  }

  // The first step of `top` must have been read. That of `next` is, by the end.
  template <class Step>
  DEVICE void for_each_step(i64 top, i64 next, Step take) {
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
      Piece pieces[2 * ROW_TILES];
#pragma unroll
      for (int k = 0; k < 2 * ROW_TILES; ++k) pieces[k] = coming[k];
      const bool is_last = step + 1 == steps;
      read(is_last ? next : top, is_last ? 0 : step + 1);
      take(pieces, step);
    }
  }

  DEVICE void add_strip(Sums& sums, i64 top, i64 next, const StepDigits* digits) {
    for_each_step(top, next, [&](const Piece* pieces, u32 step) {
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        Octet weights[2][2 * ROW_TILES];
#pragma unroll
        for (int k = 0; k < 4 * ROW_TILES; ++k) weights[k % 2][k / 2] = pieces[k / 2].weights(2 * pair + k % 2);
#pragma unroll
        for (int tile = 0; tile < COLUMN_TILES; ++tile) {
          const Pair columns = digits[tile * steps + step].of[pair][lane()];
#pragma unroll
          for (int k = 0; k < 2 * ROW_TILES; ++k) {
            const int block = k / ROW_TILES, down = k % ROW_TILES;
            mma_int8(reinterpret_cast<int(&)[4]>(sums.at[down][tile]), weights[block][2 * down],
                     weights[block][2 * down + 1], columns.at[block]);
          }
        }
      }
    });
  }
};
