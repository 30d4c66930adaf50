// The c-transform of _c_transform.py, in doubles and straight from the costs or the points' differences.
// A warp takes a line, and leaves at once unless the line is chosen, so the host need not ask which are.
#include "_core/_cuda/groups.cuh"

using Cost = COST;

enum Metric { STORED, DOT, SQEUCLIDEAN, EUCLIDEAN, COSINE };

struct TransformArgs {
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
  const double* epsilon_scales;  // [B], or null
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
  const TransformArgs& args;
  const i64 number, problem = number / args.lines, within = number - problem * args.lines;
  const Cost* const own = args.own + problem * args.batch_stride + within * args.line_stride;

  DEVICE bool is_chosen() const {
    return args.chosen[problem * args.chosen_batch_stride + within * args.chosen_line_stride];
  }

  DEVICE double weight(int j) const { return args.weights ? args.weights[problem * args.length + j] : 1; }

  DEVICE double cost(int j) const {
    if (args.metric == STORED) return widened(own[j * args.entry_stride]);
    const Cost* other = args.others + problem * args.depth * args.length + j;
    double sum = 0;
    for (i64 d = 0; d < args.depth; ++d) {
      const double x = widened(own[d * args.entry_stride]), y = widened(other[d * args.length]);
      sum += args.metric == SQEUCLIDEAN || args.metric == EUCLIDEAN ? (x - y) * (x - y) : x * y;
    }
    return args.sign * (args.metric == COSINE ? 1 - sum : args.metric == EUCLIDEAN ? sqrt(sum) : sum) + 0 * sum;  // NaN unless finite
  }

  DEVICE double value(int j, double cost) const {
    const double potential = args.potentials[problem * args.length + j];
    return potential == INF ? -INF : potential - cost;
  }

  DEVICE double field(int j, double cost) const {
    double sum = args.terms[problem * args.length + j] + args.cost_factor * cost;
    for (i64 e = 0; e < args.rank; ++e)
      sum += args.own_factors[number * args.rank + e] * args.other_factors[(problem * args.rank + e) * args.length + j];
    return args.dense ? sum + args.dense[number * args.length + j] : sum;
  }
};

extern "C" __global__ void __launch_bounds__(128) c_transform(const __grid_constant__ TransformArgs args) {
  const Line line{args, blockIdx.x * 4LL + threadIdx.x / 32};
  if (line.problem >= args.problems) return;
  if (!line.is_chosen()) {
    if (lane() == 0) args.minima[line.number] = args.means[line.number] = 0;
    return;
  }
  Warp warp;
  const double epsilon = args.epsilon * (args.epsilon_scales ? args.epsilon_scales[line.problem] : 1);
  double top = -1.7976931348623157e308;
  for (int j : warp.share(args.length))
    if (line.weight(j) != 0) top = greater(top, line.value(j, line.cost(j)));
  top = warp.greatest(top);

  double mass = 0, total = 0, shortfall = 0, weighted = 0;
  for (int j : warp.share(args.length)) {
    const double weight = line.weight(j);
    if (weight == 0) continue;
    const double cost = line.cost(j), exponent = (line.value(j, cost) - top) / epsilon;
    const double term = !args.quadratic ? weight * exp(exponent) : exponent == exponent ? exponent == 0 : exponent;
    mass += weight, total += term, shortfall += weight * expm1(exponent);
    if (args.terms && term != 0) weighted += term * line.field(j, cost);
  }
  mass = warp.sum(mass), total = warp.sum(total), shortfall = warp.sum(shortfall), weighted = warp.sum(weighted);
  if (lane() > 0) return;
  const double logarithm = args.quadratic ? 0 * total : 2 * total > mass ? log1p(shortfall / mass) : log(total / mass);
  args.minima[line.number] = total == 0 ? INF : -(top + epsilon * logarithm);
  if (args.terms) args.means[line.number] = total == 0 ? 0 : weighted / total;
}
