// Gaussian and Rademacher products on Tensor Cores. The matrix is made in the registers that feed them.
// A product sums over depths, which are the matrix's columns in a projection and its rows in a lift, for each line.
// A warp takes 64 lines and 32 depths a step. Tensor Cores do not care in what order those are numbered, so each
// lane makes one square of 8 lines x 8 depths, and needs 8 neighbouring numbers of a vector.
// The block's warps take different lines, and share the vectors through two stages of shared memory.
#include "_runtime/mma.cuh"
#include "sketch/kernels/pieces.cuh"

struct DenseTask {
  MatrixTask matrix;
  VectorsTask vectors;
  PiecesTask pieces;
  const Run<u32, 4>* quantiles;  // the 2^15 positive Gaussian values, in float16
  i64 blocks;
};

using Operand = OPERAND;  // It holds the matrix's entries exactly, and a vector's numbers in PLANES parts.

constexpr int WARPS = 8, WARP_LINES = 64, PLANES = sizeof(Element) / 2;
constexpr int REGISTERS = 2 * sizeof(Operand);  // for 8 depths
constexpr int STEPS = 8 / sizeof(Operand), STAGE_DEPTH = 32 * STEPS, STAGE_UNITS = STEPS * OCTETS;
constexpr int SIDE = KIND == GAUSSIAN ? 2 : 8, WORDS = 8 / SIDE;  // A word covers SIDE x SIDE entries.
constexpr int SUMS = 16 * OCTETS, QUADS = PLANES * REGISTERS / 4;

// A 16-bit register holds this depth and the one 2 further on: those lie 16 bits apart in a Rademacher word.
DEVICE constexpr int depth_in(int reg) { return REGISTERS == 8 ? reg : reg / 2 * 4 + reg % 2; }

struct Stage {
  Run<u32, 4> numbers[STAGE_UNITS][QUADS][32];  // A unit is one step of 8 vectors.
  u64 addends[STAGE_DEPTH / SIDE];  // A word is the mix of one of these and one that the lines give.
};

struct Shared {
  Stage stages[2];
  unsigned short quantiles[KIND == GAUSSIAN ? 1 << 15 : 8];
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

DEVICE u64 addend(u64 key, i64 square, bool is_row) { return is_row ? word(key, square) : counted(square); }

DEVICE constexpr u32 ones(Half) { return 0x3c003c00; }
DEVICE constexpr u32 ones(BFloat16) { return 0x3f803f80; }
DEVICE constexpr u32 ones(TensorFloat) { return 0x3f800000; }

struct Square {
  u64 words[WORDS][WORDS];  // by line and depth

  DEVICE u32 signs(int line, int reg) const {
    const int depth = depth_in(reg), bit = LIFTS ? 8 * line + depth : 8 * depth + line;
    const u32 half = words[0][0] >> bit / 32 * 32;
    if (REGISTERS == 8) return and_or(half << 31 - bit % 32, 0x80000000, ones(Operand{}));
    const u32 paired = LIFTS ? __byte_perm(half, half >> 2, bit % 32 < 16 ? 0x5410 : 0x7632) : half;
    return and_or(paired << 15 - bit % 16, 0x80008000, ones(Operand{}));
  }

  DEVICE u32 normals(int line, int reg) const {
    const int depth = depth_in(reg), bit = LIFTS ? 32 * (line % 2) + 16 * (depth % 2) : 32 * (depth % 2) + 16 * (line % 2);
    const auto half = [&](int of) { return u32(words[line / SIDE][of / SIDE] >> bit / 32 * 32); };
    const auto size = [&](int of) { return shared().quantiles[half(of) >> bit % 32 & 0x7fff]; };
    if (REGISTERS == 8) return __float_as_int(widened(Half{size(depth)})) | half(depth) << 16 - bit % 32 & 0x80000000;
    const u32 fields = __byte_perm(half(depth), half(depth + 2), bit % 32 ? 0x7632 : 0x5410);
    return __byte_perm(size(depth), size(depth + 2), 0x5410) | fields & 0x80008000;
  }

  DEVICE u32 entries(int line, int reg) const { return KIND == GAUSSIAN ? normals(line, reg) : signs(line, reg); }
};

template <class Number>
DEVICE u32 operand_of(const Eight<Number>& numbers, int plane, int reg) {
  if constexpr (REGISTERS == 4) {
    return __byte_perm(numbers.at[reg / 2 * 2], numbers.at[reg / 2 * 2 + 1], reg % 2 ? 0x7632 : 0x5410);
  } else {
    const float x = numbers[reg], high = __uint_as_float(__float_as_int(x) & ~0x1fffu);
    return __float_as_int(plane == 0 ? high : x == high ? 0 : x - high);  // An infinity has no low part.
  }
}

// The lines or depths that exist. They are numbered from a multiple of 8, `skipped` before the first.
struct Extent {
  i64 origin, length;
  int skipped;

  DEVICE Extent(const MatrixTask& matrix, bool is_rows)
      : origin(is_rows ? 0 : matrix.offset / 8 * 8), length(is_rows ? matrix.sketch_dim : matrix.width),
        skipped(is_rows ? 0 : matrix.offset % 8) {}

  DEVICE i64 units(int size) const { return (skipped + length - 1) / size + 1; }
};

// A block's work on 8 OCTETS vectors, WARPS x 64 lines and a range of depths.
struct Job {
  static constexpr int OWN_UNITS = (STAGE_UNITS - 1) / WARPS + 1;
  const DenseTask& task;
  const u64 key;
  const Extent lines, depths;
  const i64 first_vector, first_line;  // the warp's
  Eight<Element> arriving[OWN_UNITS];
  float totals[SUMS];

  DEVICE void read(i64 stage) {
    const i64 vector = first_vector + threadIdx.x / 32 % OCTETS * 8 + lane() / 4;
    // Vectors past the last repeat it, which keeps the warp on one path.
    const i64 start = min(vector, task.vectors.vectors - 1) * task.vectors.source_stride;
    const Row<Element> row = {task.vectors.source + start, depths.length};
#pragma unroll
    for (int own = 0; own < OWN_UNITS; ++own) {
      const int unit = threadIdx.x / 32 + own * WARPS;
      const i64 first = stage * STAGE_DEPTH + unit / OCTETS * 32 + lane() % 4 * 8 - depths.skipped;
      if (unit < STAGE_UNITS) arriving[own] = row.read(first, row.is_plain(first, 8));
    }
  }

  DEVICE void publish(i64 stage) const {
    Stage& target = shared().stages[stage & 1];
#pragma unroll
    for (int own = 0; own < OWN_UNITS; ++own)
#pragma unroll
      for (int quad = 0; quad < QUADS; ++quad) {
        const int unit = threadIdx.x / 32 + own * WARPS;
        Run<u32, 4> registers;
#pragma unroll
        for (int k = 0; k < 4; ++k)
          registers.at[k] = operand_of(arriving[own], (4 * quad + k) / REGISTERS, (4 * quad + k) % REGISTERS);
        if (unit < STAGE_UNITS) target.numbers[unit][quad][lane()] = registers;
      }
    if (threadIdx.x < STAGE_DEPTH / SIDE)
      target.addends[threadIdx.x] = addend(key, (depths.origin / SIDE + stage * (STAGE_DEPTH / SIDE)) + threadIdx.x, LIFTS);
  }

  DEVICE void multiply(const Stage& stage, const u64 (&of_lines)[WORDS]) {
    float sums[SUMS / 4][4] = {};
#pragma unroll(KIND == GAUSSIAN ? 1 : STEPS)
    for (int step = 0; step < STEPS; ++step) {
      Square square;
#pragma unroll
      for (int k = 0; k < WORDS * WORDS; ++k)
        square.words[k / WORDS][k % WORDS] =
            mixed(of_lines[k / WORDS] + stage.addends[(4 * step + lane() % 4) * WORDS + k % WORDS]);
      Run<u32, 4> numbers[OCTETS][QUADS];
#pragma unroll
      for (int k = 0; k < OCTETS * QUADS; ++k)
        numbers[k / QUADS][k % QUADS] = stage.numbers[step * OCTETS + k / QUADS][k % QUADS][lane()];
#pragma unroll
      for (int reg = 0; reg < REGISTERS; reg += 2)
#pragma unroll
        for (int line = 0; line < 8; line += 2) {
          const u32 entries[4] = {square.entries(line, reg), square.entries(line + 1, reg),
                                  square.entries(line, reg + 1), square.entries(line + 1, reg + 1)};
#pragma unroll
          for (int k = 0; k < PLANES * OCTETS; ++k) {
            const int octet = k % OCTETS, at = k / OCTETS * REGISTERS + reg;
            const Run<u32, 4>& quad = numbers[octet][at / 4];
            add_product(Operand{}, sums[4 * octet + line / 2], entries, {quad.at[at % 4], quad.at[at % 4 + 1]});
          }
        }
    }
#pragma unroll
    for (int k = 0; k < SUMS; ++k) totals[k] += sums[k / 4][k % 4];
  }

  DEVICE void write() const {
#pragma unroll
    for (int own = 0; own < 2 * OCTETS; ++own) {
      const i64 vector = first_vector + own / 2 * 8 + lane() % 4 * 2 + own % 2;
      const i64 first = first_line + lane() / 4 * 8 - lines.skipped;
      float values[8];
#pragma unroll
      for (int line = 0; line < 8; ++line)
        values[line] = totals[own / 2 * 16 + 2 * line + own % 2] * float(task.matrix.scale);
      const Row<Element> row = {task.vectors.target + vector * lines.length, lines.length};
      if (vector < task.vectors.vectors) row.write<8>(first, values, row.is_plain(first, 8));
    }
  }

  DEVICE void run(i64 tile, int piece) {
    const i64 first = piece * task.pieces.span, end = min(first + task.pieces.span, depths.units(STAGE_DEPTH));
    const bool has_lines = first_line < lines.skipped + lines.length;
    u64 of_lines[WORDS];
#pragma unroll
    for (int k = 0; k < WORDS; ++k)
      of_lines[k] = addend(key, (lines.origin + first_line) / SIDE + lane() / 4 * WORDS + k, !LIFTS);
    read(first);
    __syncthreads();  // The last job has finished with the stages.
#pragma unroll 1
    for (i64 stage = first; stage < end; ++stage) {
      publish(stage);
      if (stage + 1 < end) read(stage + 1);
      __syncthreads();
      if (has_lines) multiply(shared().stages[stage & 1], of_lines);
    }
    if (has_lines && Piece{task.pieces, tile * WARPS + threadIdx.x / 32, piece, 32 * SUMS}.complete(totals)) write();
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, OCTETS == 1 ? 2 : 1)
    multiply_dense(const __grid_constant__ DenseTask task) {
  if (KIND == GAUSSIAN)
#pragma unroll 16
    for (int at = 0; at < sizeof shared().quantiles / 16; at += 32 * WARPS)
      reinterpret_cast<Run<u32, 4>*>(shared().quantiles)[at + threadIdx.x] = task.quantiles[at + threadIdx.x];
  const u64 key = key_of(task.matrix, KIND);
  const Extent lines(task.matrix, !LIFTS), depths(task.matrix, LIFTS);
  const i64 down = lines.units(WARPS * WARP_LINES), tiles = down * ((task.vectors.vectors - 1) / (8 * OCTETS) + 1);
  for (i64 job = blockIdx.x; job < tiles * task.pieces.pieces; job += task.blocks) {
    const i64 tile = job % tiles, first_line = (tile % down * WARPS + threadIdx.x / 32) * WARP_LINES;
    Job{task, key, lines, depths, tile / down * (8 * OCTETS), first_line}.run(tile, job / tiles);
  }
}
