// Sinkhorn's pass over implicit costs on Hopper, with the results of reduce_lines in reduce_lines_triton.py.
// The exponential unit is the ceiling, so each warpgroup keeps it busy on one tile of 64 x 64 products
// while the Tensor Cores make the next. Triton waits for a product as soon as it has started it.
#include "_core/_cuda/groups.cuh"
#include "_runtime/ptx/tma.cuh"
#include "_runtime/ptx/wgmma.cuh"
#include "transport/_cuda/operands.cuh"

struct LogSumExpArgs {
  const char* points;  // as in operands.cuh
  const float* vectors;  // [B, 2, padded], of which the first are the biases
  const BiasPlanes* bias_planes;  // [B, padded]
  const float* factors;
  const int* modes;
  float* partials;  // [B, `partial_words`], each [top and sum, pieces, lines]
  i64 partial_words;
  i64 own_at;
  i64 other_at;
  i64 padded;
  i64 lines;
  i64 length;
  i64 pieces;
};

constexpr int THREADS = 2 * LINES, STEPS = DEPTH / 16, EIGHT_BYTES = 16 * DEPTH, PLANE_BYTES = 2 * DEPTH * TILE_LINES;
// Shared memory holds the mbarriers, and then the stages: a tile's planes and its biases in each.
constexpr int STAGES_AT = 256, BIAS_BYTES = 16 * TILE_LINES, STAGE_BYTES = PLANES * PLANE_BYTES + BIAS_BYTES;
// A sum this near its guess has lost no term that matters, here or when the pieces are merged.
constexpr float MOST_SURPRISE = 0x1p40f;

struct Barriers { Mbarrier full[STAGES], empty[STAGES]; };
struct alignas(8) Pair { float at[2]; };

// For the thread's two lines: the sum of 2 ^ (value - top).
struct Totals { float tops[2], sums[2]; };

DEVICE float sum_of_quad(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// Where a block works.
struct Place {
  u32 problem, piece, line;  // The thread's other line is 8 further on.
  i64 first_column;  // among all the problems' padded lines
  u32 tiles;
  int mode;
  float factor;

  DEVICE explicit Place(const LogSumExpArgs& args) {
    const u32 pieces = args.pieces, bundles = u32(args.lines - 1) / LINES + 1;
    const u32 all_tiles = u32(args.length - 1) / TILE_LINES + 1, span = (all_tiles - 1) / pieces + 1;
    problem = blockIdx.x / bundles / pieces, piece = blockIdx.x / bundles % pieces;
    line = blockIdx.x % bundles * LINES + threadIdx.x / 32 * 16 + lane() / 4;
    first_column = problem * args.padded + args.other_at + piece * span * TILE_LINES;
    tiles = min(span, all_tiles - piece * span);
    mode = uniform(args.modes[problem]), factor = args.factors[problem];
  }
};

// One block's piece of LINES lines. With GUESSED, the tops are given and the Tensor Cores add the biases,
// so a term takes three instructions and not six.
template <bool REFINED, bool GUESSED>
struct Piece {
  static constexpr int USED = REFINED ? 2 : 1;
  const LogSumExpArgs& args;
  const Place& place;
  Totals totals;
  Fragment own[USED * STEPS];

  DEVICE Barriers& barriers() const { return reinterpret_cast<Barriers*>(shared_memory())[GUESSED]; }

  DEVICE void load_own() {
    const i64 line = place.problem * args.padded + args.own_at + place.line;
    for (int step = 0; step < USED * STEPS; ++step)
      for (int k = 0; k < 4; ++k) {
        const int along = step % STEPS * 16 + k / 2 * 8 + lane() % 4 * 2;
        const i64 at = place_in_tiles(line + k % 2 * 8, step / STEPS, along, PLANES, DEPTH);
        own[step].pairs[k] = *reinterpret_cast<const u32*>(args.points + 2 * at);
      }
  }

  DEVICE void copy_tile(u32 tile) const {
    char* stage = shared_memory() + STAGES_AT + tile % STAGES * STAGE_BYTES;
    const i64 first = place.first_column + tile * TILE_LINES;
    Mbarrier& full = barriers().full[tile % STAGES];
    tma_copy(stage, args.points + first * (2 * PLANES * DEPTH), USED * PLANE_BYTES, full);
    if (GUESSED) tma_copy(stage + PLANES * PLANE_BYTES, args.bias_planes + first, BIAS_BYTES, full);
  }

  // The stage to refill is an older one, which the slowest warp has most likely left.
  DEVICE void release(u32 tile) const {
    constexpr int LAG = STAGES - 2;
    if (lane() == 0) mbarrier_arrive(barriers().empty[tile % STAGES]);
    if (threadIdx.x == 0 && tile >= LAG && tile - LAG + STAGES < place.tiles) {
      mbarrier_wait((tile - LAG) / STAGES, barriers().empty[(tile - LAG) % STAGES]);
      copy_tile(tile - LAG + STAGES);
    }
    __syncwarp();
  }

  DEVICE void multiply(Accumulator& product, u32 tile, int half) const {
    const u32 stage = STAGES_AT / 16 + tile % STAGES * (STAGE_BYTES / 16);
    const auto step = [&](int plane, int at) {
      return CoreMatrices{stage + (2 * plane + half) * (PLANE_BYTES / 32) + 16 * at, 128, EIGHT_BYTES};
    };
    wgmma_fence();
    // The small terms go first, so that their sum is not rounded twice.
    wgmma<false>(product, own[REFINED ? STEPS : 0], step(0, 0));
    for (int at = 1; at < STEPS; ++at) wgmma<true>(product, own[(REFINED ? STEPS : 0) + at], step(0, at));
    for (int at = 0; REFINED && at < STEPS; ++at) wgmma<true>(product, own[at], step(1, at));
    for (int at = 0; REFINED && at < STEPS; ++at) wgmma<true>(product, own[at], step(0, at));
    constexpr u32 HALVES = 0x3f003f00;  // The one core of biases is read twice.
    const CoreMatrices biases = {stage + PLANES * PLANE_BYTES / 16 + half * (BIAS_BYTES / 32), 0, 128};
    if (GUESSED) wgmma<true, true>(product, {HALVES, HALVES, HALVES, HALVES}, biases);
    wgmma_commit();
  }

  DEVICE void add(const Accumulator& product, int column) {
    const i64 first = place.problem * args.padded + place.first_column + column;
    const Pair* biases = reinterpret_cast<const Pair*>(args.vectors + first) + lane() % 4;
    for (int row = 0; row < 2; ++row) {
      float& top = totals.tops[row];
      float exponents[16], sum = 0;
      for (int k = 0; k < 16; ++k) {
        const float rest = GUESSED ? -top : biases[k / 2 * 4].at[k % 2];
        exponents[k] = product.at[k / 2 * 4 + row * 2 + k % 2] * place.factor + rest;
      }
      if (!GUESSED) {
        const float old = top;
        for (float value : exponents) top = fmaxf(top, value);
        for (float& value : exponents) value -= top;
        totals.sums[row] *= power_of_two(old - top);
      }
      for (int k = 0; k < 16; ++k) sum = k ? sum + power_of_two(exponents[k]) : power_of_two(exponents[k]);
      totals.sums[row] += sum;
      keep_in_register(totals.sums[row]);  // or the exponentials could be put off until after the wait
    }
  }

  DEVICE Totals run() {
    for (u32 tile = 0; tile < STAGES; ++tile)
      if (threadIdx.x == 0 && tile < place.tiles) copy_tile(tile);
    __syncwarp();
    load_own();
    Accumulator even = {}, odd = {};
    mbarrier_wait(0, barriers().full[0]);
    multiply(even, 0, 0);
    wgmma_wait_all(even);
#pragma unroll 1
    for (u32 tile = 0; tile < place.tiles; ++tile) {
      multiply(odd, tile, 1);
      add(even, tile * TILE_LINES);
      wgmma_wait_all(odd);
      release(tile);
      // After the last tile, this multiplies whatever the next stage holds, and nothing reads the product.
      if (tile + 1 < place.tiles) mbarrier_wait((tile + 1) / STAGES, barriers().full[(tile + 1) % STAGES]);
      multiply(even, tile + 1, 0);
      add(odd, tile * TILE_LINES + TILE_LINES / 2);
      wgmma_wait_all(even);
    }
    for (int row = 0; row < 2; ++row) {
      float top = totals.tops[row];
      for (int distance = 1; distance < 4; distance *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, distance));
      totals.sums[row] = sum_of_quad(totals.sums[row] * power_of_two(totals.tops[row] - top));
      totals.tops[row] = top;
    }
    return totals;
  }
};

template <bool GUESSED>
DEVICE Totals total_piece(const LogSumExpArgs& args, const Place& place, Totals start) {
  if constexpr (PLANES == 2)
    if (!(place.mode & COARSE)) return Piece<true, GUESSED>{args, place, start}.run();
  return Piece<false, GUESSED>{args, place, start}.run();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    logsumexp_sm90(const __grid_constant__ LogSumExpArgs args) {
  const Place place(args);
  if (place.mode == DONE) return;
  float* tops = args.partials + place.problem * args.partial_words + place.piece * args.lines + place.line;
  float* sums = tops + args.pieces * args.lines;
  const bool present[2] = {place.line < args.lines, place.line + 8 < args.lines};
  if (threadIdx.x < 2 * STAGES) {
    const int guessed = threadIdx.x / STAGES, stage = threadIdx.x % STAGES;
    Barriers& barriers = reinterpret_cast<Barriers*>(shared_memory())[guessed];
    mbarrier_init(barriers.full[stage], 1 + guessed);
    mbarrier_init(barriers.empty[stage], THREADS / 32);
  }

  Totals totals = {};
  // Below this factor, a bias over it could overflow.
  bool doubt = !(place.mode & STEADY) || !(fabsf(place.factor) > 0x1p-60f);
  for (int row = 0; row < 2; ++row) {
    if (present[row] && !doubt) totals.tops[row] = tops[8 * row] + log2f(sums[8 * row]);
    doubt |= !(fabsf(totals.tops[row]) < float(INF));
  }
  if (!(doubt = uniform(__syncthreads_or(doubt)))) {
    totals = total_piece<true>(args, place, totals);
    for (int row = 0; row < 2; ++row)
      doubt |= present[row] && !(totals.sums[row] < MOST_SURPRISE && totals.sums[row] > 1 / MOST_SURPRISE);
    doubt = uniform(__syncthreads_or(doubt));
  }
  // The first tops are finite, so that a line of masked columns gives 0 and not NaN.
  if (doubt) totals = total_piece<false>(args, place, {{-3.4e38f, -3.4e38f}, {}});
  for (int row = 0; row < 2; ++row)
    if (lane() % 4 == 0 && present[row]) tops[8 * row] = totals.tops[row], sums[8 * row] = totals.sums[row];
}
