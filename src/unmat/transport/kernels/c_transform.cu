// The c-transform of _c_transform.py, in doubles and straight from the costs or the points' differences.
// A warp takes a line, and leaves at once unless the line is chosen, so the host need not ask which are.
#include "_core/kernels/groups.cuh"

using Cost = COST;

enum Metric { STORED, DOT, SQUARED_DISTANCE, COSINE };

struct TransformTask {
  const u8* chosen;
  i64 chosen_batch_stride;
  i64 chosen_line_stride;
  const Cost* own;  // the costs [B, lines, length], or the lines' points [B, lines, depth]
  i64 batch_stride;
  i64 line_stride;
  i64 entry_stride;
  const Cost* others;  // [B, depth, length]. From here on, all is contiguous.
  const double* potentials;  // [B, length]
  const double* weights;  // [B, length], or null for equal ones
  const double* terms;  // of the field: [B, length], or null if there is no field
  const double* own_factors;  // [B, lines, rank]
  const double* other_factors;  // [B, rank, length]
  const double* dense;  // [B, lines, length], or null
  double* minima;  // [B, lines]
  double* means;  // the minima again, if there is no field
  i64 problems;
  i64 lines;
  i64 length;
  i64 depth;
  i64 rank;
  i64 metric;
  i64 quadratic;
  double sign;  // of the costs
  double cost_factor;
  double epsilon;
};

struct Line {
  const TransformTask& task;
  const i64 number, problem = number / task.lines, within = number - problem * task.lines;
  const Cost* const own = task.own + problem * task.batch_stride + within * task.line_stride;

  DEVICE bool is_chosen() const {
    return task.chosen[problem * task.chosen_batch_stride + within * task.chosen_line_stride];
  }

  DEVICE double weight(int j) const { return task.weights ? task.weights[problem * task.length + j] : 1; }

  DEVICE double cost(int j) const {
    if (task.metric == STORED) return widened(own[j * task.entry_stride]);
    const Cost* other = task.others + problem * task.depth * task.length + j;
    double sum = 0;
    for (i64 d = 0; d < task.depth; ++d) {
      const double x = widened(own[d * task.entry_stride]), y = widened(other[d * task.length]);
      sum += task.metric == SQUARED_DISTANCE ? (x - y) * (x - y) : x * y;
    }
    return task.sign * (task.metric == COSINE ? 1 - sum : sum) + 0 * sum;  // NaN unless finite
  }

  DEVICE double value(int j, double cost) const {
    const double potential = task.potentials[problem * task.length + j];
    return potential == INF ? -INF : potential - cost;
  }

  DEVICE double field(int j, double cost) const {
    double sum = task.terms[problem * task.length + j] + task.cost_factor * cost;
    for (i64 e = 0; e < task.rank; ++e)
      sum += task.own_factors[number * task.rank + e] * task.other_factors[(problem * task.rank + e) * task.length + j];
    return task.dense ? sum + task.dense[number * task.length + j] : sum;
  }
};

extern "C" __global__ void __launch_bounds__(128) transform_lines(const __grid_constant__ TransformTask task) {
  const Line line{task, blockIdx.x * 4LL + threadIdx.x / 32};
  if (line.problem >= task.problems) return;
  if (!line.is_chosen()) {
    if (lane() == 0) task.minima[line.number] = task.means[line.number] = 0;
    return;
  }
  Warp warp;
  double top = -1.7976931348623157e308;
  for (int j : warp.share(task.length))
    if (line.weight(j) != 0) top = greater(top, line.value(j, line.cost(j)));
  top = warp.greatest(top);

  double mass = 0, total = 0, shortfall = 0, weighted = 0;
  for (int j : warp.share(task.length)) {
    const double weight = line.weight(j);
    if (weight == 0) continue;
    const double cost = line.cost(j), exponent = (line.value(j, cost) - top) / task.epsilon;
    const double term = !task.quadratic ? weight * exp(exponent) : exponent == exponent ? exponent == 0 : exponent;
    mass += weight, total += term, shortfall += weight * expm1(exponent);
    if (task.terms && term != 0) weighted += term * line.field(j, cost);
  }
  mass = warp.sum(mass), total = warp.sum(total), shortfall = warp.sum(shortfall), weighted = warp.sum(weighted);
  if (lane() > 0) return;
  const double logarithm = task.quadratic ? 0 * total : 2 * total > mass ? log1p(shortfall / mass) : log(total / mass);
  task.minima[line.number] = total == 0 ? INF : -(top + task.epsilon * logarithm);
  if (task.terms) task.means[line.number] = total == 0 ? 0 : weighted / total;
}
