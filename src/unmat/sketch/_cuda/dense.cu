// Gaussian and Rademacher products on Tensor Cores. The matrix is made in the registers that feed them.
// A product sums over depths, which are the matrix's columns in a projection and its rows in a lift, for each line.
// A warp takes 64 lines and 32 depths a step. Tensor Cores do not care in what order those are numbered, so each
// lane makes one square of 8 lines x 8 depths, and needs 8 neighbouring numbers of a vector.
// The block's warps take different lines, and share the vectors through two stages of shared memory.
#include "_runtime/ptx/mma.cuh"
#include "sketch/_cuda/pieces.cuh"

struct DenseArgs {
  MatrixArgs matrix;
  VectorsArgs vectors;
  PiecesArgs pieces;
  i64 blocks;
};

using Operand = OPERAND;  // It holds the matrix's entries exactly, and a vector's numbers in PLANES parts.
using Products = NarrowMma<Operand, OCTETS, ON_HOPPER>;

constexpr int WARPS = 8, WARP_LINES = 64, PLANES = sizeof(Element) / 2;
constexpr int REGISTERS = 2 * sizeof(Operand);  // for 8 depths
constexpr int STEPS = 16 / (PLANES * sizeof(Operand)), STAGE_DEPTH = 32 * STEPS;
constexpr int SIDE = KIND == GAUSSIAN ? 2 : 8, WORDS = 8 / SIDE;  // A word covers SIDE x SIDE entries.
constexpr int SUMS = 16 * OCTETS, CORES = PLANES * REGISTERS;

// A 16-bit register holds this depth and the one 2 further on: those lie 16 bits apart in a Rademacher word.
DEVICE constexpr int depth_in(int reg) { return REGISTERS == 8 ? reg : reg / 2 * 4 + reg % 2; }

struct Stage {
  u32 numbers[STEPS][OCTETS][CORES][32];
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
  int halves[WORDS][WORDS][2];  // of its words, by line and depth

  DEVICE Square(const u64 (&of_lines)[WORDS], const Stage& stage, int step) {
#pragma unroll
    for (int k = 0; k < WORDS * WORDS; ++k) {
      const u64 bits = mixed(of_lines[k / WORDS] + stage.addends[(4 * step + lane() % 4) * WORDS + k % WORDS]);
      // Knowing that they were one word, the compiler would use its slower 64-bit shifts.
      for (int half = 0; half < 2; ++half) keep_in_register(halves[k / WORDS][k % WORDS][half] = bits >> 32 * half);
    }
  }

  DEVICE u32 signs(int line, int reg) const {
    const int depth = depth_in(reg), bit = LIFTS ? 8 * line + depth : 8 * depth + line;
    const u32 half = halves[0][0][bit / 32];
    if (REGISTERS == 8) return and_or(half << 31 - bit % 32, 0x80000000, ones(Operand{}));
    const u32 paired = LIFTS ? __byte_perm(half, half >> 2, bit % 32 < 16 ? 0x5410 : 0x7632) : half;
    return and_or(paired << 15 - bit % 16, 0x80008000, ones(Operand{}));
  }

  DEVICE u32 normals(int line, int reg) const {
    const int depth = depth_in(reg);
    const int bit = LIFTS ? 32 * (line % 2) + 16 * (depth % 2) : 32 * (depth % 2) + 16 * (line % 2);
    const auto half = [&](int of) { return u32(halves[line / SIDE][of / SIDE][bit / 32]); };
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

  DEVICE Extent(const MatrixArgs& matrix, bool is_rows)
      : origin(is_rows ? 0 : matrix.offset / 8 * 8), length(is_rows ? matrix.sketch_dim : matrix.width),
        skipped(is_rows ? 0 : matrix.offset % 8) {}

  DEVICE i64 units(int size) const { return (skipped + length - 1) / size + 1; }
};

// A block's work on 8 OCTETS vectors, WARPS x 64 lines and a range of depths.
struct Job {
  static constexpr int OWN_STEPS = (STEPS * OCTETS - 1) / WARPS + 1;  // that a warp reads, of 8 vectors
  const DenseArgs& args;
  const u64 key;
  const Extent lines, depths;
  const i64 first_vector, first_line;  // the warp's
  Eight<Element> arriving[OWN_STEPS];
  float totals[SUMS];

  static DEVICE int own_octet() { return threadIdx.x / 32 % OCTETS; }
  static DEVICE int first_own_step() { return threadIdx.x / 32 / OCTETS * OWN_STEPS; }

  DEVICE void read(i64 stage) {
    if (first_own_step() >= STEPS) return;
    // Vectors past the last repeat it, which keeps the warp on one path.
    const i64 vector = min(first_vector + own_octet() * 8 + lane() / 4, args.vectors.vectors - 1);
    const Row<Element> row = {args.vectors.source + vector * args.vectors.source_stride, depths.length};
    const i64 first = stage * STAGE_DEPTH + (first_own_step() * 32 + lane() % 4 * 8 - depths.skipped);
    const auto read_all = [&](bool plain) {
#pragma unroll
      for (int own = 0; own < OWN_STEPS; ++own) arriving[own] = row.read(first + 32 * own, plain);
    };
    if (row.is_plain(first, 32 * OWN_STEPS - 24)) read_all(true);
    else read_all(false);
  }

  DEVICE void publish(i64 stage) const {
    Stage& target = shared().stages[stage & 1];
    if (first_own_step() < STEPS)
#pragma unroll
      for (int k = 0; k < OWN_STEPS * CORES; ++k)
        target.numbers[first_own_step() + k / CORES][own_octet()][k % CORES][lane()] =
            operand_of(arriving[k / CORES], k % CORES / REGISTERS, k % REGISTERS);
    const i64 square = depths.origin / SIDE + stage * (STAGE_DEPTH / SIDE) + threadIdx.x;
    if (threadIdx.x < STAGE_DEPTH / SIDE) target.addends[threadIdx.x] = addend(key, square, LIFTS);
    Products::publish_writes();
  }

  DEVICE void multiply(u32 parity, const u64 (&of_lines)[WORDS]) {
    const Stage& stage = shared().stages[parity];
    Products products[4];  // one for each two of a lane's lines
    Square ahead(of_lines, stage, 0);  // A lone word is one chain of instructions, which needs other work beside it.
#pragma unroll(KIND == GAUSSIAN ? 1 : STEPS)
    for (int step = 0; step < STEPS; ++step) {
      const Square square = KIND == GAUSSIAN ? Square(of_lines, stage, step) : ahead;
      if (KIND == RADEMACHER && step + 1 < STEPS) ahead = {of_lines, stage, step + 1};
#pragma unroll
      for (int reg = 0; reg < REGISTERS; reg += 2) {
        Fragment entries[4];
#pragma unroll
        for (int k = 0; k < 16; ++k) entries[k / 4].pairs[k % 4] = square.entries(k / 4 * 2 + k % 2, reg + k % 4 / 2);
        Products::begin(entries);
#pragma unroll
        for (int k = 0; k < 4 * PLANES; ++k) {
          const u32 core = step * OCTETS * CORES + k / 4 * REGISTERS + reg;
          const CoreMatrices numbers = {parity * u32(sizeof(Stage) / 16) + 8 * core, 128, 128 * CORES};
          products[k % 4].start(entries[k % 4], numbers, step > 0 || reg > 0 || k >= 4);
        }
        Products::commit();
      }
    }
    Products::finish(products);
#pragma unroll
    for (int k = 0; k < SUMS; ++k) totals[k] += products[k / (4 * OCTETS)].sums[k % (4 * OCTETS)];
  }

  DEVICE void write() const {
#pragma unroll
    for (int own = 0; own < 2 * OCTETS; ++own) {
      const i64 vector = first_vector + own / 2 * 8 + lane() % 4 * 2 + own % 2;
      const i64 first = first_line + lane() / 4 * 8 - lines.skipped;
      float values[8];
#pragma unroll
      for (int line = 0; line < 8; ++line)
        values[line] = totals[(line / 2 * OCTETS + own / 2) * 4 + line % 2 * 2 + own % 2] * float(args.matrix.scale);
      const Row<Element> row = {args.vectors.target + vector * lines.length, lines.length};
      if (vector < args.vectors.vectors) row.write<8>(first, values, row.is_plain(first, 8));
    }
  }

  DEVICE void run(i64 tile, int piece) {
    const i64 first = piece * args.pieces.span, end = min(first + args.pieces.span, depths.units(STAGE_DEPTH));
    const i64 end_line = lines.skipped + lines.length;
    const bool multiplies = uniform((first_line & -4 * WARP_LINES) < end_line);  // with its warpgroup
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
      if (multiplies) multiply(uniform(stage & 1), of_lines);
    }
    const Piece own = {args.pieces, tile * WARPS + threadIdx.x / 32, piece, 32 * SUMS};
    if (first_line < end_line && own.complete(totals)) write();
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, OCTETS == 1 ? 2 : 1)
    multiply_dense(const __grid_constant__ DenseArgs args) {
#ifdef QUANTILES
  using Chunk = Run<u32, 4>;
  const Chunk* sizes = reinterpret_cast<const Chunk*>(&NORMAL_SIZES) + threadIdx.x;
#pragma unroll
  for (int at = 0; at < sizeof NORMAL_SIZES / sizeof(Chunk); at += 32 * WARPS)
    reinterpret_cast<Chunk*>(shared().quantiles)[at + threadIdx.x] = sizes[at];
#endif
  const u64 key = key_of(args.matrix, KIND);
  const Extent lines(args.matrix, !LIFTS), depths(args.matrix, LIFTS);
  const i64 down = lines.units(WARPS * WARP_LINES), tiles = down * ((args.vectors.vectors - 1) / (8 * OCTETS) + 1);
  for (i64 job = blockIdx.x; job < tiles * args.pieces.pieces; job += args.blocks) {
    const i64 tile = job % tiles, first_line = (tile % down * WARPS + threadIdx.x / 32) * WARP_LINES;
    Job{args, key, lines, depths, tile / down * (8 * OCTETS), first_line}.run(tile, job / tiles);
  }
}
