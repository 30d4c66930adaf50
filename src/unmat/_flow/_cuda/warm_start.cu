// Prices for the simplex to start from: over-relaxed Sinkhorn on all pairs, at a temperature that falls every round.
// A block takes a problem. The columns' totals are summed in fixed point, so that they repeat from run to run.
#include "_core/_cuda/groups.cuh"

struct WarmStartArgs {
  const double* costs;  // [B, N, M]
  const i64* supplies;
  const i64* demands;
  double* prices;
  double* reaches;
  i64 n;
  i64 m;
  i64 lanes;  // that share a row: a power of two up to 32
  i64 rounds;
  double cooling;  // of a round
  double cold_reach;
};

constexpr double HOTTEST = 0.25, WARM_REACH = 1e-3;  // times the costs' mean height above their rows' least
constexpr float OVERSHOOT = 0.9f, LONGEST_STEP = 9;  // in temperatures
constexpr int COLUMN_BYTES = 12;

struct Sinkhorn {
  const WarmStartArgs& args;
  const int n = args.n, m = args.m, lanes = args.lanes;
  const double* const costs = args.costs + blockIdx.x * args.n * m;
  const i64 *const supplies = args.supplies + blockIdx.x * args.n, *const demands = args.demands + blockIdx.x * args.m;
  double* const prices = reinterpret_cast<double*>(shared_memory() + GROUP_BYTES);
  u32* const totals = reinterpret_cast<u32*>(prices + m);
  Block block;
  double unit;  // A whole amount's share of the mass

  DEVICE explicit Sinkhorn(const WarmStartArgs& args) : args(args) {
    double mass = 0;
    for (int row : block.share(n)) mass += supplies[row];
    for (int column : block.share(m)) prices[column] = totals[column] = 0;
    unit = 1 / greater(block.sum(mass), 1);
  }

  template <class T, class Combine>
  DEVICE T along_row(T x, Combine combine) const {
    for (int distance = 1; distance < lanes; distance *= 2) x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
  }

  // Every lane visits a row's costs, its own columns, the row's share of the mass and its least cost plus price.
  // Past the last row, and for one that no column may take, there are no columns and no share.
  template <class Visit>
  DEVICE void for_each_row(Visit visit) const {
    for (int first = 0; first < n; first += blockDim.x / lanes) {
      const int row = min(first + int(threadIdx.x) / lanes, n - 1);
      const double* own = costs + row * args.m;
      Share columns = {lane() % lanes, lanes, first + threadIdx.x / lanes < n ? m : 0};
      double level = INF;
#pragma unroll 4
      for (int column : columns) level = lesser(level, own[column] + prices[column]);
      level = along_row(level, lesser);
      const bool is_live = level < INF;
      columns.count *= is_live;
      visit(own, columns, is_live ? supplies[row] * unit : 0, is_live ? level : 0);
    }
  }

  DEVICE void take_round(double temperature) {
    const double rate = 1.4426950408889634 / temperature;
    for_each_row([&](const double* own, Share columns, double share, double level) {
      const auto term = [&](int at) { return power_of_two(float((level - (own[at] + prices[at])) * rate)); };
      float sum = 0;
#pragma unroll 4
      for (int column : columns) sum += term(column);
      const float factor = 0x1p30f * float(share) / along_row(sum, [](float x, float y) { return x + y; });
#pragma unroll 4
      for (int column : columns)
        if (const u32 flow = __float2int_rn(factor * term(column))) atomicAdd(totals + column, flow);
    });
    block.sync();
    for (int column : block.share(m)) {
      const float ratio = (totals[column] + 1.f) / (float(0x1p30 * demands[column] * unit) + 1);
      const float step = fminf(fmaxf(logf(ratio), -LONGEST_STEP), LONGEST_STEP);
      prices[column] += temperature * (step + OVERSHOOT * (step < 0 ? -log1pf(-step) : step)), totals[column] = 0;
    }
    block.sync();
  }

  // No plan costs less.
  DEVICE double dual_value() {
    double value = 0;
    for_each_row([&](const double*, Share, double share, double level) { value += share * level / lanes; });
    for (int column : block.share(m)) value -= demands[column] * unit * prices[column];
    return block.sum(value);
  }
};

extern "C" __global__ void __launch_bounds__(1024, 1) warm_start(const __grid_constant__ WarmStartArgs args) {
  Sinkhorn sinkhorn(args);
  Block& block = sinkhorn.block;
  double heights = 0, pairs = 0, magnitude = 0;
  sinkhorn.for_each_row([&](const double* own, Share columns, double share, double level) {
    magnitude += share * fabs(level) / sinkhorn.lanes;
    for (int column : columns)
      if (own[column] < INF) heights += own[column] - level, ++pairs;
  });
  heights = block.sum(heights), pairs = block.sum(pairs), magnitude = block.sum(magnitude);
  const double height = heights / greater(pairs, 1);
  double temperature = HOTTEST * height;
  for (int round = 0; round < args.rounds && temperature > 0x1p-1000; ++round, temperature *= args.cooling)
    sinkhorn.take_round(temperature);

  // Unused sentinels make prices so large that they would round the paid costs away. Then the start is cold.
  double largest = height;
  for (int column : block.share(sinkhorn.m)) largest = greater(largest, fabs(sinkhorn.prices[column]));
  largest = block.greatest(largest);
  const bool is_warm = height > 0 && largest <= args.cold_reach * greater(magnitude, sinkhorn.dual_value());
  for (int column : block.share(sinkhorn.m))
    args.prices[blockIdx.x * args.m + column] = is_warm * sinkhorn.prices[column];
  if (threadIdx.x == 0) args.reaches[blockIdx.x] = is_warm ? WARM_REACH * height : args.cold_reach * magnitude;
}
