// The c-transform of _c_transform.py, in doubles and straight from the costs or the points' differences.
#include "_core/_cuda/groups.cuh"

using Cost = COST;

enum Metric { STORED, DOT, SQEUCLIDEAN, EUCLIDEAN, COSINE };

struct LinesArgs {
  const Cost* own;  // the costs [B, lines, length], or the lines' points [B, lines, depth]
  i64 batch_stride;
  i64 line_stride;
  i64 entry_stride;
  const Cost* others;  // [B, depth, length]. From here on, all is contiguous.
  const double* potentials;  // [B, length], with a stride
  i64 potentials_stride;
  const double* weights;  // [B, length], or null for equal ones
  const double* epsilon_scales;  // [B], or null
  const double* terms;  // of the field: [B, length], or null if there is no field
  const double* own_factors;  // [B, lines, rank]
  const double* other_factors;  // [B, rank, length]
  const double* dense;  // [B, lines, length], or null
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

struct Transform { double minimum, mean; };

struct Line {
  const LinesArgs& args;
  const i64 number, problem = number / args.lines, within = number - problem * args.lines;
  const Cost* const own = args.own + problem * args.batch_stride + within * args.line_stride;

  DEVICE double epsilon() const { return args.epsilon * (args.epsilon_scales ? args.epsilon_scales[problem] : 1); }
  DEVICE double weight(int j) const { return args.weights ? args.weights[problem * args.length + j] : 1; }

  DEVICE double cost(int j) const {
    if (args.metric == STORED) return widened(own[j * args.entry_stride]);
    const Cost* other = args.others + problem * args.depth * args.length + j;
    double sum = 0;
    for (i64 d = 0; d < args.depth; ++d) {
      const double x = widened(own[d * args.entry_stride]), y = widened(other[d * args.length]);
      sum += args.metric == SQEUCLIDEAN || args.metric == EUCLIDEAN ? (x - y) * (x - y) : x * y;
    }
    const double cost = args.metric == COSINE ? 1 - sum : args.metric == EUCLIDEAN ? sqrt(sum) : sum;
    return args.sign * cost + 0 * sum;  // NaN unless finite
  }

  DEVICE double field(int j, double cost) const {
    double sum = args.terms[problem * args.length + j] + args.cost_factor * cost;
    for (i64 e = 0; e < args.rank; ++e)
      sum += args.own_factors[number * args.rank + e] * args.other_factors[(problem * args.rank + e) * args.length + j];
    return args.dense ? sum + args.dense[number * args.length + j] : sum;
  }

  // A whole warp calls it. The potentials are taken through `adjusted`.
  template <class Adjust>
  DEVICE Transform transform(Adjust adjusted) const {
    const auto value = [&](int j, double cost) {
      const double potential = args.potentials[problem * args.potentials_stride + j];
      return potential == INF ? -INF : adjusted(potential) - cost;
    };
    Warp warp;
    double top = -1.7976931348623157e308;
    for (int j : warp.share(args.length))
      if (weight(j) != 0) top = greater(top, value(j, cost(j)));
    top = warp.greatest(top);

    const double epsilon = this->epsilon();
    double mass = 0, total = 0, shortfall = 0, weighted = 0;
    for (int j : warp.share(args.length)) {
      const double share = weight(j);
      if (share == 0) continue;
      const double paid = cost(j), exponent = (value(j, paid) - top) / epsilon;
      const double term = !args.quadratic ? share * exp(exponent) : exponent == exponent ? exponent == 0 : exponent;
      mass += share, total += term, shortfall += share * expm1(exponent);
      if (args.terms && term != 0) weighted += term * field(j, paid);
    }
    mass = warp.sum(mass), total = warp.sum(total), shortfall = warp.sum(shortfall), weighted = warp.sum(weighted);
    const double logarithm = args.quadratic ? 0 * total : 2 * total > mass ? log1p(shortfall / mass) : log(total / mass);
    return total == 0 ? Transform{INF, 0} : Transform{-(top + epsilon * logarithm), weighted / total};
  }
};
