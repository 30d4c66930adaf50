// Parts of edge generation's passes: a tile's best offers, the costs of chosen pairs, and a screening's picks.
#include "_core/_cuda/groups.cuh"
#include "_core/_cuda/rng.cuh"

using Element = ELEMENT;

constexpr int SLOTS = 512;
constexpr int LANES_PER_PAIR = 8;

struct SlotArgs {
  const Element* tile;
  i64 row_stride;
  i64 col_stride;
  const double* prices;
  double* offers;  // [rows of the tile, SLOTS]
  int* columns;
  i64 column_count;
  double factor;
  double temperature;
  i64 seed;
};

// One block per row. Thread t keeps the least cost + price + noise of columns t, t + SLOTS, ...
extern "C" __global__ void __launch_bounds__(SLOTS) best_in_slots(const __grid_constant__ SlotArgs args) {
  const Element* costs = args.tile + blockIdx.x * args.row_stride;
  const i64 slot = i64(blockIdx.x) * SLOTS + threadIdx.x;
  double best = INF;
  int column = 0;
  u32 random = mix(mix(args.seed) + u32(slot));
#pragma unroll 8
  for (int j = threadIdx.x; j < args.column_count; j += SLOTS) {
    random = random * 1664525u + 1013904223u;
    const double noise = args.temperature * logf((random + 1.0f) * 0x1p-32f);
    const double offer = widened(costs[j * args.col_stride]) * args.factor + args.prices[j] + noise;
    if (offer < best) best = offer, column = j;
  }
  args.offers[slot] = best;
  args.columns[slot] = column;
}

struct PairArgs {
  const double* x;
  const double* y;
  const int* rows;
  const int* columns;
  double* costs;
  i64 pairs;
  i64 dimensions;
  i64 power;  // of the distance; or 0, for x . y
  double factor;
};

extern "C" __global__ void __launch_bounds__(256) cost_pairs(const __grid_constant__ PairArgs args) {
  const i64 pair = min((i64(blockIdx.x) * blockDim.x + threadIdx.x) / LANES_PER_PAIR, args.pairs - 1);
  const double *x = args.x + args.rows[pair] * args.dimensions, *y = args.y + args.columns[pair] * args.dimensions;
  double sum = 0;
  for (int d = threadIdx.x % LANES_PER_PAIR; d < args.dimensions; d += LANES_PER_PAIR)
    sum += args.power ? (x[d] - y[d]) * (x[d] - y[d]) : x[d] * y[d];
  for (int distance = LANES_PER_PAIR / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  if (threadIdx.x % LANES_PER_PAIR == 0) args.costs[pair] = (args.power == 1 ? sqrt(sum) : sum) * args.factor;
}

struct LeastSlotsArgs {
  const float* values;  // [rows, SLOTS], from a screening
  const int* columns;
  int* picks;   // [rows, count]: the columns of the least values, in order
  float* rest;  // [rows]: lowered to the next value
  i64 rows;
  i64 count;  // under 32
  i64 last_column;  // An empty slot names a column past it.
};

// One warp per row. PyTorch's topk takes several times as long as screening a row against a thousand columns.
extern "C" __global__ void __launch_bounds__(256) least_slots(const __grid_constant__ LeastSlotsArgs args) {
  const i64 row = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  if (row >= args.rows) return;
  const float* values = args.values + row * SLOTS;
  u32 keys[SLOTS / 32], own_pick = 0;
#pragma unroll
  for (int k = 0; k < SLOTS / 32; ++k) {
    const int bits = __float_as_int(values[32 * k + lane()]);
    keys[k] = bits ^ (bits >> 31 | 1u << 31);
  }
  Warp warp;
  for (int rank = 0; rank <= args.count; ++rank) {
    u32 least = ~0u, slot = lane();
#pragma unroll
    for (int k = 0; k < SLOTS / 32; ++k)
      if (keys[k] < least) least = keys[k], slot = 32 * k + lane();
    slot = warp.least_word(least == warp.least_word(least) ? slot : ~0u);
#pragma unroll
    for (int k = 0; k < SLOTS / 32; ++k)
      if (32 * k + lane() == slot) keys[k] = ~0u;
    if (lane() == rank) own_pick = slot;
  }
  if (lane() < args.count)
    args.picks[row * args.count + lane()] = min(args.columns[row * SLOTS + own_pick], int(args.last_column));
  if (lane() == args.count) args.rest[row] = fminf(args.rest[row], values[own_pick]);
}
