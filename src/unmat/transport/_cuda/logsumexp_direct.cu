// Sinkhorn's pass over points of few dimensions, from their differences, which skips the tiles that carry no mass.
// A block takes LINES lines. For each tile of columns it keeps a gap: a bound on any of the tile's values
// (bias - cost) less its line's total, in the costs' units. A gap is exact when its tile is read. While the tile
// is skipped, it grows by the most that the tile's biases rise and the lines' totals fall. All start at 0.
#include "_core/_cuda/groups.cuh"
#include "transport/_cuda/operands.cuh"

constexpr int LINES = 32, WARPS = 4, THREADS = 32 * WARPS, STEP = 64;
constexpr int MOST_TILES = 16 * THREADS;  // A thread has a bit for each of its own.
constexpr int OWN = 4, ACROSS = LINES / OWN, WIDTH = 8;  // A lane takes OWN lines by WIDTH columns at a time.
constexpr int SHARED_BYTES = 2 * WARPS * LINES * 8;
constexpr float LOWEST = -3.4e38f;

struct DirectArgs {
  const float* points;  // [B, DEPTH, padded]
  const double* weights;  // of the lines, or null
  const float* vectors;  // [B, 2, padded], of which the first are the biases
  const float* factors;
  const int* modes;
  float* partials;  // [B, `partial_words`], each [top and sum, pieces, lines]
  float* gaps;  // [B, bundles of lines, tiles]
  float* totals;  // [B, pieces, lines]. These, and all the below, are in the costs' units.
  float* last_biases;  // [B, length]
  float* rises;  // [B, tiles]
  float* units;  // [B, 2]: of this pass's exponents, and of the last one's
  i64 partial_words;
  i64 own_at;
  i64 other_at;
  i64 padded;
  i64 lines;
  i64 length;
  i64 pieces;
  i64 tiles;
  i64 span;  // a tile's columns, in whole STEPs
  double unseen_bits;  // a value this far below its line's total does not count
};

struct alignas(16) Four { float at[4]; };
struct alignas(8) Total { float top, sum; };

DEVICE float greatest_of_lanes(float x) {
  for (int distance = 1; distance < 32; distance *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

DEVICE Total merged(Total x, Total y) {
  const float top = fmaxf(x.top, y.top);
  return {top, x.sum * power_of_two(x.top - top) + y.sum * power_of_two(y.top - top)};
}

// A warp to a tile.
extern "C" __global__ void __launch_bounds__(THREADS) measure_rises(const __grid_constant__ DirectArgs args) {
  const u32 blocks = (args.tiles + WARPS - 1) / WARPS, problem = blockIdx.x / blocks;
  const int tile = blockIdx.x % blocks * WARPS + threadIdx.x / 32;
  if (args.modes[problem] == DONE || tile >= args.tiles) return;
  const float unit = -1 / args.factors[problem], *biases = args.vectors + 2 * problem * args.padded + args.other_at;
  float rise = -INF, *last = args.last_biases + problem * args.length;
  for (int j = tile * args.span + lane(); j < min((tile + 1) * args.span, args.length); j += 32) {
    const float bias = biases[j] * unit;
    rise = fmaxf(rise, bias - last[j]);
    last[j] = bias;
  }
  rise = greatest_of_lanes(rise);
  if (lane() == 0) args.rises[problem * args.tiles + tile] = rise;
  if (lane() == 0 && tile == 0) args.units[2 * problem + 1] = args.units[2 * problem], args.units[2 * problem] = unit;
}

#define EACH(k, count) _Pragma("unroll") for (int k = 0; k < count; ++k)

struct Bundle {
  const DirectArgs& args;
  const u32 bundles = (args.lines + LINES - 1) / LINES, problem = blockIdx.x / bundles / u32(args.pieces);
  const int piece = blockIdx.x / bundles % u32(args.pieces);
  const int first_line = blockIdx.x % bundles * LINES + lane() % ACROSS * OWN;
  const float factor = args.factors[problem], unit = args.units[2 * problem];
  const float* const points = args.points + problem * DEPTH * args.padded;
  float* const stored_totals = args.totals + (i64(problem) * args.pieces + piece) * args.lines + first_line;
  float own[DEPTH][OWN];
  float known[OWN];  // the totals that gaps are measured from. NaN leaves a line out.
  Total running[OWN];

  DEVICE explicit Bundle(const DirectArgs& args) : args(args) {
    EACH(r, OWN) {
      const int line = first_line + r;
      const bool live = line < args.lines && (!args.weights || args.weights[problem * args.lines + line] != 0);
      EACH(d, DEPTH) own[d][r] = points[d * args.padded + args.own_at + line];
      known[r] = live ? stored_totals[r] : float(INF - INF);
      running[r] = {LOWEST, 0};
    }
  }

  static DEVICE void load(float (&to)[WIDTH], const float* from) {
    EACH(k, WIDTH) to[k] = reinterpret_cast<const Four*>(from)[k / 4].at[k % 4];
  }

  // Returns the tile's gap.
  DEVICE float add(int tile) {
    const float* biases = args.vectors + 2 * problem * args.padded + args.other_at;
    const int stop = min((tile + 1) * args.span, (args.length + STEP - 1) / STEP * STEP);
    float gap = -INF;
#pragma unroll 2
    for (int j = tile * args.span + lane() / ACROSS * WIDTH; j < stop; j += 32 / ACROSS * WIDTH) {
      float values[OWN][WIDTH] = {}, loaded[WIDTH];
      EACH(d, DEPTH) {
        load(loaded, points + d * args.padded + args.other_at + j);
        EACH(r, OWN) EACH(k, WIDTH) {
          const float difference = own[d][r] - loaded[k];
          values[r][k] = d ? values[r][k] + difference * difference : difference * difference;
        }
      }
      load(loaded, biases + j);
      EACH(r, OWN) {
        float highest = -INF;
        EACH(k, WIDTH) {
          values[r][k] = (ROOT ? square_root(values[r][k]) : values[r][k]) * factor + loaded[k];
          highest = k ? fmaxf(highest, values[r][k]) : values[r][k];
        }
        gap = fmaxf(gap, highest * unit - known[r]);
        const float top = fmaxf(running[r].top, highest);
        running[r] = {top, running[r].sum * power_of_two(running[r].top - top)};
        EACH(k, WIDTH) running[r].sum += power_of_two(values[r][k] - top);
      }
    }
    return greatest_of_lanes(gap);
  }

  // Reads the tiles that lanes want. Each such lane gets its tile's gap.
  DEVICE void add_wanted(bool wanted, int tile, float& gap) {
    for (u32 lanes = __ballot_sync(ALL_LANES, wanted); lanes; lanes &= lanes - 1) {
      const int from = __ffs(lanes) - 1;
      const float found = add(__shfl_sync(ALL_LANES, tile, from));
      if (lane() == from) gap = found;
    }
  }

  // Sets `known` to the block's totals so far, which the last call stores. Returns the most that one fell.
  DEVICE float settle(bool is_last) {
    Total* of_warps = reinterpret_cast<Total*>(shared_memory()) + is_last * WARPS * LINES + lane() % ACROSS * OWN;
    EACH(r, OWN) {
      Total total = running[r];
      for (int distance = ACROSS; distance < 32; distance *= 2)
        total = merged(total, {__shfl_xor_sync(ALL_LANES, total.top, distance),
                               __shfl_xor_sync(ALL_LANES, total.sum, distance)});
      if (lane() < ACROSS) of_warps[threadIdx.x / 32 * LINES + r] = total;
    }
    __syncthreads();
    float fall = -INF, *tops = args.partials + problem * args.partial_words + piece * args.lines + first_line;
    EACH(r, OWN) {
      Total total = of_warps[r];
      for (int warp = 1; warp < WARPS; ++warp) total = merged(total, of_warps[warp * LINES + r]);
      const float now = known[r] == known[r] ? (total.top + log2f(total.sum)) * unit : known[r];
      fall = fmaxf(fall, known[r] - now);
      known[r] = now;
      if (is_last && threadIdx.x < ACROSS && first_line + r < args.lines)
        stored_totals[r] = now, tops[r] = total.top, tops[args.pieces * args.lines + r] = total.sum;
    }
    return greatest_of_lanes(fall);
  }
};

// The tiles that counted last time go first. They give totals from which to judge the others.
extern "C" __global__ void __launch_bounds__(THREADS, 4) logsumexp_direct(const __grid_constant__ DirectArgs args) {
  Bundle bundle(args);
  if (args.modes[bundle.problem] == DONE) return;
  float* gaps = args.gaps + (i64(bundle.problem) * bundle.bundles + blockIdx.x % bundle.bundles) * args.tiles;
  const float* rises = args.rises + bundle.problem * args.tiles;
  const int warps = WARPS * args.pieces, warp = bundle.piece * WARPS + threadIdx.x / 32;
  u32 read = 0;
  float fall = 0;
#pragma unroll 1
  for (int second = 0; second < 2; ++second) {
    const float least = -args.unseen_bits * fmaxf(bundle.unit, second ? 0 : args.units[2 * bundle.problem + 1]);
#pragma unroll 1
    for (int first = warp, bit = 1; first < args.tiles; first += 32 * warps, bit *= 2) {
      const int tile = first + lane() * warps;
      const bool present = tile < args.tiles, was_read = read & bit;
      float gap = present ? gaps[tile] : 0;
      if (present && second) gap += (was_read ? 0 : rises[tile]) + fall;
      const bool wanted = present && !was_read && !(gap <= least);
      bundle.add_wanted(wanted, tile, gap);
      read |= wanted ? bit : 0;
      if (present) gaps[tile] = gap;
    }
    fall = bundle.settle(second);
  }
}
