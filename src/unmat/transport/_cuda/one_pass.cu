// Sinkhorn with one read of the costs, and one exponential for each, per round.
// A group of `lanes` threads holds a row in registers, WIDTH columns a thread. It scales the row to its
// weight, and adds it to running column sums that also stay in registers. A column whose sum leaves
// Real's range has lost digits, and then the round's columns are totalled again in the log domain.
// Costs so large that Real's rounding of them would show in the error get two such passes a round.
#include "transport/_cuda/stored.cuh"
#include "transport/_cuda/sinkhorn.cuh"

struct GroupsArgs {
  i64 lanes;
  i64 sums_at;  // the byte offset of the groups' column sums in shared memory
  i64 block_sums_at;  // the word offset of the blocks' in the workspace
};

struct OnePassArgs {
  SolveArgs solve;
  StoredArgs stored;
  GroupsArgs groups;
  RoundsArgs rounds;
};

constexpr int QUADS = WIDTH / 4, MAX_WARPS = 16;
constexpr bool BIAS_IN_REGISTERS = WIDTH * sizeof(Real) <= 64;
// Whether there are registers to load the next row during this one
constexpr bool EARLY = BIAS_IN_REGISTERS && sizeof(Real) == 4;
constexpr Real LOWEST = sizeof(Real) == 4 ? -3.4028234663852886e38 : -1.7976931348623157e308;
constexpr Real LEAST_SUM = sizeof(Real) == 4 ? 1e-28 : 1e-290;

struct alignas(16) Reals { Real at[4]; };
struct alignas(2 * sizeof(Real)) Scaled { Real top, sum; };

// Shared memory: the block's scratch, two sets of the warps' row totals, then the columns' biases.
constexpr int BIASES_AT = GROUP_BYTES + 2 * MAX_WARPS * 16;

DEVICE Reals reals_at(const Real* address) { return *reinterpret_cast<const Reals*>(address); }

// The rows that one group walks over.
struct Path {
  const Cost* costs;
  i64 row_stride;
  const double* weights;
  double* totals;  // [2, rows]: each row's top and sum
  Real* sums;  // for the group's column sums
  Real rate, relaxed_share;
  int rows, cols, lanes, first_row, stride, steps;
  bool aligned;
};

// One thread's part of a sweep. SIDE_BY_SIDE lanes of a warp share a row, and take its Quads in turn.
template <int SIDE_BY_SIDE>
struct Walk {
  static constexpr int QUAD_STEP = 4 * SIDE_BY_SIDE;
  const Path path;
  const int lanes = SIDE_BY_SIDE < 32 ? SIDE_BY_SIDE : path.lanes, warps = lanes / 32;
  const int group = threadIdx.x / lanes, place = threadIdx.x % lanes;
  const int first_column = place / 32 * 32 * WIDTH + place % 32 * 4, columns_left = path.cols - first_column;
  const Real rate = path.rate;
  const Real* const highs = on_chip<Real>(BIASES_AT) + first_column;
  const Real* const lows = highs + lanes * WIDTH;

  struct Row {
    Quad quads[QUADS];
    double weight;
  };

  DEVICE void load(Row& loaded, int row) const {
    loaded.weight = 0;
    if (u32(row) >= u32(path.rows)) return;
    loaded.weight = path.weights[row];
    const Cost* costs = path.costs + row * path.row_stride + first_column;
    if (path.aligned) {
      for (int quad = 0; quad < QUADS; ++quad)
        if (quad * QUAD_STEP < columns_left)
          loaded.quads[quad] = *reinterpret_cast<const Quad*>(costs + quad * QUAD_STEP);
    } else {
      for (int k = 0; k < WIDTH; ++k)
        if (k / 4 * QUAD_STEP + k % 4 < columns_left) loaded.quads[k / 4].at[k % 4] = costs[k / 4 * QUAD_STEP + k % 4];
    }
  }

  DEVICE Real term(Real value, Real top) const { return power_of_two((value - top) * rate); }

  template <int COUNT>
  DEVICE Scaled across_lanes(Scaled own) const {
    Real top = own.top;
    for (int distance = 1; distance < COUNT; distance *= 2) top = fmax(top, from_lane(top, distance));
    Real sum = own.sum * term(own.top, top);
    for (int distance = 1; distance < COUNT; distance *= 2) sum += from_lane(sum, distance);
    return {top, sum};
  }

  DEVICE Scaled across_group(Scaled own, int step) const {
    const Scaled of_warp = across_lanes<SIDE_BY_SIDE>(own);
    if (warps <= 1) return of_warp;
    Scaled* of_warps = on_chip<Scaled>(GROUP_BYTES) + step % 2 * MAX_WARPS;
    if (lane() == 0) of_warps[threadIdx.x / 32] = of_warp;
    __syncthreads();
    const int warp = lane() % MAX_WARPS;
    return across_lanes<MAX_WARPS>(warp < warps ? of_warps[group * warps + warp] : Scaled{LOWEST, 0});
  }

  // Turns the values into their terms relative to the greatest, and returns that and their sum.
  DEVICE Scaled exponentiate(Real (&values)[WIDTH], const Reals (&own_lows)[QUADS]) const {
    Scaled own = {LOWEST, 0};
    for (Real value : values) own.top = fmax(own.top, value);
    for (int quad = 0; quad < QUADS; ++quad) {
      const Reals low = BIAS_IN_REGISTERS ? own_lows[quad] : reals_at(lows + quad * QUAD_STEP);
      for (int e = 0; e < 4; ++e) {
        Real& value = values[4 * quad + e];
        value = power_of_two((value - own.top) * rate + low.at[e]);
        own.sum += value;
      }
    }
    if (own.sum != own.sum) {  // A NaN cost does not count in a column that takes no part.
      const volatile Real* reread = highs;  // or the compiler would hold them in registers for this
      own.sum = 0;
      for (int k = 0; k < WIDTH; ++k) {
        if (reread[k / 4 * QUAD_STEP + k % 4] == Real(-INF)) values[k] = 0;
        own.sum += values[k];
      }
    }
    return own;
  }

  // What the row's terms are multiplied by. Relaxed, the row gets its weight times exp(-f / relax).
  DEVICE Real row_factor(Scaled total, Real weight) const {
    const Real balanced = weight * reciprocal(total.sum);
    if (path.relaxed_share == 0) return balanced;
    return total.sum == 0 ? 0 : balanced * power_of_two(path.relaxed_share * (total.top * rate + log2(total.sum)));
  }

  DEVICE void run() const {
    Reals own_highs[QUADS], own_lows[QUADS], column_sums[QUADS] = {};
    for (int quad = 0; quad < QUADS && BIAS_IN_REGISTERS; ++quad) {
      own_highs[quad] = reals_at(highs + quad * QUAD_STEP);
      own_lows[quad] = reals_at(lows + quad * QUAD_STEP);
    }
    int row = path.first_row;
    Row next = {};
    if (EARLY) load(next, row);
#pragma unroll 1
    for (int step = 0; step < path.steps; ++step, row += path.stride) {
      if (!EARLY) next = {}, load(next, row);
      Real terms[WIDTH];
      for (int quad = 0; quad < QUADS; ++quad) {
        const Reals high = BIAS_IN_REGISTERS ? own_highs[quad] : reals_at(highs + quad * QUAD_STEP);
        for (int e = 0; e < 4; ++e) terms[4 * quad + e] = high.at[e] - widened(next.quads[quad].at[e]);
      }
      const Real weight = next.weight;
      if (EARLY) load(next, row + path.stride);
      const Scaled own = exponentiate(terms, own_lows), total = across_group(own, step);
      if (place == 0 && row < path.rows) {
        path.totals[row] = total.top;
        path.totals[path.rows + row] = total.sum;
      }
      if (weight == 0) continue;
      const Real factor = row_factor(total, weight) * term(own.top, total.top);
      for (int k = 0; k < WIDTH; ++k) column_sums[k / 4].at[k % 4] += factor * terms[k];
    }
    Real* own_sums = path.sums + first_column;
    for (int quad = 0; quad < QUADS; ++quad) *reinterpret_cast<Reals*>(own_sums + quad * QUAD_STEP) = column_sums[quad];
  }
};

// Not inlined, so that the solver's own state is out of the registers while it runs.
template <int SIDE_BY_SIDE>
__device__ __noinline__ void walk(const Path path) { Walk<SIDE_BY_SIDE>{path}.run(); }

template <int SIDE_BY_SIDE = SHARES_WARPS ? 1 : 32>
DEVICE void walk_any(const Path& path) {
  if constexpr (SIDE_BY_SIDE < 16)
    if (path.lanes > SIDE_BY_SIDE) return walk_any<2 * SIDE_BY_SIDE>(path);
  walk<SIDE_BY_SIDE>(path);
}

struct Sweep {
  Problem& problem;
  const OnePassArgs& args;
  const Matrix& matrix;
  const int lanes = args.groups.lanes, padded = lanes * WIDTH, groups = blockDim.x / lanes;
  const Real rate = LOG2_E / problem.epsilon;

  // A bias is split so that an outlier column's large one keeps its small part: high + low / rate.
  DEVICE void split_biases() {
    Real *highs = on_chip<Real>(BIASES_AT), *lows = highs + padded;
#pragma unroll 8
    for (int column = threadIdx.x; column < padded; column += blockDim.x) {
      const double bias = column < args.solve.cols ? problem.array(BIAS, COLUMNS)[column] : -INF;
      const Real high = bias, low = Real(bias - high) * rate;
      highs[column] = high;
      lows[column] = fmax(Real(-16), fmin(low, Real(16)));
    }
    __syncthreads();
  }

  DEVICE Path path(bool upwards, Real* sums) const {
    const int rows = args.solve.rows, group = threadIdx.x / lanes;
    const int per_step = groups * problem.team.blocks, steps = (rows - 1) / per_step + 1;
    const int first_row = (upwards ? steps - 1 : 0) * per_step + problem.team.member * groups + group;
    const Real relaxed_share = args.solve.row_inverse_relax == 0 ? 0 : 1 - Sinkhorn::damping(problem, ROWS);
    return {matrix.costs, matrix.row_stride, problem.array(WEIGHT), problem.array(Sinkhorn::ARRAYS),
            sums + group * padded, rate, relaxed_share, rows, int(args.solve.cols), lanes, first_row,
            upwards ? -per_step : per_step, steps, matrix.aligned};
  }

  // Each batch of loads is one trip to the L2 cache, and three cover the 132 blocks of an H100.
  DEVICE Real sum_down(const Real* sums, int count, int column) const {
    constexpr int BATCH = 176 / sizeof(Real);
    Real sum = 0;
    sums += column;
    int k = 0;
#pragma unroll 1
    for (; count - k > 8; k += BATCH) {
      Real loaded[BATCH];
      for (int at = 0; at < BATCH; ++at) loaded[at] = k + at < count ? sums[(k + at) * padded] : 0;
      for (Real part : loaded) sum += part;
    }
    for (int at = 0; at < 8; ++at) sum += k + at < count ? sums[(k + at) * padded] : 0;
    return sum;
  }

  // Returns the error, or NaN if a column's sum is out of range.
  DEVICE double propose(i64 round) {
    Team& team = problem.team;
    Real* group_sums = on_chip<Real>(args.groups.sums_at);
    Real* block_sums = reinterpret_cast<Real*>(problem.words() + args.groups.block_sums_at);
    const int busy_groups = min(groups, int(args.solve.rows));
    split_biases();
    // Going back the way it came, a sweep starts on the rows that are still in the L2 cache.
    walk_any(path(round % 2, groups > 1 ? group_sums : block_sums + team.member * padded));
    if (groups > 1 && team.blocks > 1) {
      __syncthreads();
      for (int column : team.block.share(args.solve.cols))
        block_sums[team.member * padded + column] = sum_down(group_sums, busy_groups, column);
    }
    team.sync();
    const bool local = groups > 1 && team.blocks == 1;
    return Sinkhorn::propose_columns(problem, [&](int column, double g, double weight) {
      const Real sum = sum_down(local ? group_sums : block_sums, local ? busy_groups : team.blocks, column);
      const Real ratio = sum / Real(weight);
      if (g == INF) return g;
      const bool in_range = sum > LEAST_SUM && ratio > LEAST_SUM && ratio < 1 / LEAST_SUM;
      return in_range ? g - problem.epsilon * log(ratio) : NOT_A_NUMBER;
    });
  }
};

DEVICE void finish_rows(Problem& problem) {
  Sinkhorn::update_rows(problem, 0, merged<Sinkhorn>(problem, ROWS, partials_of<Sinkhorn>(problem, ROWS, 1)));
}

// The columns' biases go back to g first, since a sweep may have set them for the next round.
DEVICE double propose_by_passes(Problem& problem, const StoredArgs& args, const Matrix& matrix, bool rows_too) {
  if (rows_too) {
    for (int column : problem.share(COLUMNS))
      Sinkhorn::set_bias(problem, COLUMNS, column, problem.array(POTENTIAL, COLUMNS)[column], problem.epsilon);
  } else {
    finish_rows(problem);
  }
#pragma unroll 1  // A second copy of the pass would add a sixth to the time to compile.
  for (Side side = rows_too ? ROWS : COLUMNS;; side = COLUMNS) {
    problem.team.sync();
    const auto totals = reduce_lines<Sinkhorn>(problem, args, matrix, side);
    if (side == COLUMNS) return Sinkhorn::propose_from_totals(problem, totals);
    Sinkhorn::update_rows(problem, 0, totals);
  }
}

// A sweep rounds each bias minus cost, which for the terms that matter is about the row's top.
// Past epsilon, that scales the row's mass exponentially, so no weight is small enough to hide it.
DEVICE bool rounding_shows(Problem& problem) {
  const double* tops = problem.array(Sinkhorn::ARRAYS);
  const double epsilon = problem.epsilon;
  double error = 0;
  for (int row : problem.share(ROWS)) {
    const double weight = problem.array(WEIGHT)[row], rounding = fabs(tops[row]) * 0x1p-24;
    if (weight > 0 && tops[row] > LOWEST) error += rounding < epsilon ? weight * rounding : INF;
  }
  const double allowed = problem.args.tolerance < 0 ? 1e-3 : greater(problem.args.tolerance, 2e-6);
  return problem.relative(problem.team.sum(error)) > allowed * epsilon;
}

DEVICE void take_rounds(Problem& problem, const OnePassArgs& args, const Matrix& matrix) {
  bool careful = false;
  for (i64 round = args.rounds.first_round; round < args.rounds.stop_round; ++round) {
    double error = careful ? 0 : Sweep{problem, args, matrix}.propose(round);
    const i64 age = problem.update() == ACCELERATED ? problem.progress.annealing.age : round - args.rounds.first_round;
    const bool due = sizeof(Real) == 4 && !careful && age % 16 == 0;
    careful = careful || (due && rounding_shows(problem));
    const bool by_passes = careful || error != error;
    if (by_passes) error = propose_by_passes(problem, args.stored, matrix, careful);
    if (Sinkhorn::ends(problem, round, error, args.solve.tolerance)) {
      if (!by_passes) finish_rows(problem);
      Sinkhorn::finish(problem, round, error);
      break;
    }
    Sinkhorn::accept_columns(problem, round, error, args.solve.tolerance);
  }
}

extern "C" __global__ void __launch_bounds__(32 * MAX_WARPS, 1)
    sinkhorn_one_pass(const __grid_constant__ OnePassArgs args) {
  Problem problem(args.solve, args.rounds, on_chip<double>(args.stored.arrays_at));
  const Matrix matrix = place_costs(problem, args.stored);
  do {
    if (!enter<Sinkhorn>(problem)) return;
    take_rounds(problem, args, matrix);
  } while (problem.starts_retry());
  if (!args.rounds.may_stop) problem.suspend();
}
