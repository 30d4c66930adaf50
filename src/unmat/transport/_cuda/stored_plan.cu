// Makes the rows of a solved plan from stored costs, as TiledCoupling does in _coupling.py, and writes
// or sums them. `lanes` threads share a row. Sinkhorn reads it twice, the second time from a cache.
#include "_core/_cuda/groups.cuh"

using Cost = COST;

struct PlanArgs {
  const Cost* costs;
  const double* own;  // [B, N]: Sinkhorn's row masses, or null for equal ones; or dual ascent's row biases
  const double* biases;  // [B, M]
  const double* row_terms;  // of the field, which is all ones if these are null
  const double* col_terms;
  const double* scales;  // [B], or null
  const double* epsilon_scales;  // [B], or null
  void* matrix;  // [B, N, M], or null
  double* sums;  // [B, N], or null
  i64 biases_stride;
  i64 scales_stride;
  i64 batch_stride;
  i64 row_stride;
  i64 col_stride;
  i64 problems;
  i64 rows;
  i64 cols;
  i64 lanes;
  i64 wide;  // the matrix holds doubles, not floats
  i64 quadratic;
  i64 of_plan;
  double cost_factor;
  double epsilon;
};

constexpr int IN_FLIGHT = 8;

// Some of a thread's columns: their costs, and their biases minus those, or -inf for a pair that takes no part.
struct Pairs {
  double costs[IN_FLIGHT], values[IN_FLIGHT];

  DEVICE Pairs(const Cost* row, i64 stride, const double* biases, int first, int step, int cols, bool live) {
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      const int column = min(first + k * step, cols - 1);
      const double bias = biases[column];
      costs[k] = widened(row[column * stride]);
      values[k] = live && bias != -INF && first + k * step < cols ? bias - costs[k] : -INF;
    }
  }
};

extern "C" __global__ void __launch_bounds__(256, 2) make_plan_rows(const __grid_constant__ PlanArgs args) {
  const int lanes = args.lanes, place = threadIdx.x % lanes;
  const i64 line = i64(blockIdx.x) * (blockDim.x / lanes) + threadIdx.x / lanes, problem = line / args.rows;
  const bool present = problem < args.problems;
  const int cols = present ? args.cols : 0;
  const Cost* costs = args.costs + problem * args.batch_stride + (line - problem * args.rows) * args.row_stride;
  const double epsilon = args.epsilon * (args.epsilon_scales && present ? args.epsilon_scales[problem] : 1);
  const double own = !present ? 0 : args.own ? args.own[line] : 1.0 / args.rows, rate = 1.4426950408889634 / epsilon;
  const auto pairs_from = [&](int first) {
    const bool live = own != (args.quadratic ? -INF : 0);
    return Pairs(costs, args.col_stride, args.biases + problem * args.biases_stride, first, lanes, cols, live);
  };
  const auto sum_of_lanes = [lanes](double x) {
    for (int distance = 1; distance < lanes; distance *= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
    return x;
  };

  double factor = args.scales && present ? args.scales[problem * args.scales_stride] : 1, top = -1.7976931348623157e308;
  if (args.quadratic || !args.of_plan) factor /= epsilon;
  if (!args.quadratic) {
    double total = 0;
    for (int first = place; first < cols; first += IN_FLIGHT * lanes) {
      const Pairs pairs = pairs_from(first);
      const double old = top;
#pragma unroll
      for (double value : pairs.values) top = greater(top, value);
      total *= exp2((old - top) * rate);
#pragma unroll
      for (double value : pairs.values) total += exp2((value - top) * rate);
    }
    const double own_top = top;
    for (int distance = 1; distance < lanes; distance *= 2)
      top = greater(top, __shfl_xor_sync(ALL_LANES, top, distance));
    factor *= own / greater(sum_of_lanes(total * exp2((own_top - top) * rate)), 1);
  }

  double sum = 0;
  const double row_term = args.row_terms && present ? args.row_terms[line] : 0;
  for (int first = place; first < cols; first += IN_FLIGHT * lanes) {
    const Pairs pairs = pairs_from(first);
    double weights[IN_FLIGHT];
    if (args.quadratic) {
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k) {
        weights[k] = greater(pairs.values[k] + own, 0);
        if (!args.of_plan && weights[k] > 0) weights[k] = 1;
      }
    } else {
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k) weights[k] = exp2((pairs.values[k] - top) * rate);
    }
    if (args.row_terms) {
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k) {
        const double col_term = args.col_terms[problem * cols + min(first + k * lanes, cols - 1)];
        if (weights[k] != 0) weights[k] *= pairs.costs[k] * args.cost_factor + row_term + col_term;
      }
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      const i64 at = line * cols + first + k * lanes;
      sum += weights[k] *= factor;
      if (!args.matrix || first + k * lanes >= cols) continue;
      if (args.wide) static_cast<double*>(args.matrix)[at] = weights[k];
      else static_cast<float*>(args.matrix)[at] = weights[k];
    }
  }
  sum = sum_of_lanes(sum);
  if (args.sums && present && place == 0) args.sums[line] = sum;
}
