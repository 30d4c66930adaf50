// What a solver reads from the Tensor Core passes (reduce_lines.py), and what it writes for them.
#include "transport/_cuda/ascent.cuh"
#include "transport/_cuda/operands.cuh"
#include "transport/_cuda/sinkhorn.cuh"

struct ExchangeArgs {
  const double* offsets;  // [B, N + M]: a cost is its row's offset, its column's, and factor times a product
  const double* scales;  // [B, 3]: that factor, then the error of a coarse product and of a precise one
  const Real* partials;  // [B, 2 sides, `partial_words`]
  Real* vectors;  // [B, 2, padded_rows + padded_cols]: biases, then dual ascent's margins
  BiasPlanes* bias_planes;  // [B, padded_rows + padded_cols], or null
  Real* factors;  // [B]
  int* modes;  // [B]
  i64 partial_words;
  i64 padded_rows;
  i64 padded_cols;
  i64 row_pieces;
  i64 col_pieces;
  i64 coarse_rounds;
  i64 refinable;  // the host can go on more precisely, so the solve may stop at the error of its products
};

// With a fixed count of rounds, coarse products below this error are as good as any for the early ones.
constexpr double HARMLESS_ERROR = 0.01;

struct Exchange {
  Problem& problem;
  const ExchangeArgs& args;

  // The passes work in units of epsilon / log2(e) for Sinkhorn, which saves a multiplication a cost.
  static DEVICE double unit(double epsilon) { return METHOD::LOGARITHMIC ? epsilon / LOG2_E : 1; }
  DEVICE const double* offsets(Side side) const {
    return args.offsets + problem.number() * problem.lines() + problem.first(side);
  }
  DEVICE double scale(int which) const { return args.scales[3 * problem.number() + which]; }

  DEVICE auto totals(Side side) const {
    const int pieces = side == ROWS ? args.row_pieces : args.col_pieces;
    const i64 place = 2 * problem.number() + side;
    const Partials<const Real> partials{args.partials + place * args.partial_words, pieces, problem.count(side)};
    const auto total_of = merged<METHOD>(problem, side, partials, unit(problem.epsilon));
    return [total_of, own_offsets = offsets(side)](int line) {
      auto total = total_of(line);
      // Dual ascent's passes add the line's own bias. Its test of the offset catches a NaN point.
      total.top -= (METHOD::LOGARITHMIC ? 1 : 0) * own_offsets[line];
      return total;
    };
  }

  DEVICE void publish(Side side, double epsilon) const {
    const i64 padded = args.padded_rows + args.padded_cols;
    const i64 first = padded * problem.number() + (side == ROWS ? 0 : args.padded_rows);
    Real* biases = args.vectors + padded * problem.number() + first;
    const double rate = 1 / unit(epsilon), per_product = -1 / scale(0);
    for (int line : problem.team.share(side == ROWS ? args.padded_rows : args.padded_cols)) {
      const bool present = line < problem.count(side);
      const double bias = present ? problem.array(BIAS, side)[line] - offsets(side)[line] : -INF;
      biases[line] = bias * rate;
      if (args.bias_planes) args.bias_planes[first + line] = BiasPlanes::of(bias * per_product);
      if (!METHOD::LOGARITHMIC) biases[padded + line] = present ? Ascent::margin(problem, side, line, epsilon) : 0;
    }
  }

  // The marginal error that an error in the costs leads to.
  DEVICE double noise(int which, double epsilon) const {
    const double lines = max(problem.args.rows, problem.args.cols);
    return scale(which) / (METHOD::LOGARITHMIC ? epsilon : epsilon * problem.progress.mass / lines);
  }

  DEVICE bool coarse_will_do(i64 round, double error, double epsilon) const {
    const double coarse_noise = noise(1, epsilon), tolerance = problem.args.tolerance;
    if (round >= args.coarse_rounds) return false;
    return tolerance < 0 ? coarse_noise < greater(error, HARMLESS_ERROR) : error > greater(coarse_noise, 2 * tolerance);
  }

  DEVICE void prepare_round(int mode, double epsilon) const {
    if (!METHOD::LOGARITHMIC) publish(ROWS, epsilon);
    publish(COLUMNS, epsilon);
    if (problem.team.rank() == 0) {
      args.factors[problem.number()] = -scale(0) / unit(epsilon);
      args.modes[problem.number()] = mode;
    }
    problem.suspend();
  }

  // Updates the columns from `source.totals`, and readies the next round.
  template <class Source>
  DEVICE void end_round(const Source& source, int mode, i64 round) const {
    const double epsilon = problem.epsilon;
    // Products that are off by more than epsilon give no start to go on from, which an infinite error tells.
    const double floor = noise(2, epsilon) >= 1 ? INF : noise(2, epsilon);
    const double tolerance = mode & COARSE ? -1 : greater(problem.args.tolerance, args.refinable ? floor : -1);
    const double error = METHOD::update_columns(problem, round, tolerance, source.totals(COLUMNS));
    // An error below that of the products proves nothing, so the host is told of the larger.
    double& reported = problem.result()[problem.lines()];
    if (problem.progress.done && problem.team.rank() == 0) reported = greater(reported, floor);
    const double next_epsilon = problem.next_epsilon;
    const bool coarse = mode & COARSE && coarse_will_do(round + 1, error, next_epsilon);
    const int next_mode = (coarse ? COARSE : 0) | (next_epsilon == epsilon ? STEADY : 0);
    prepare_round(problem.progress.done ? DONE : next_mode, next_epsilon);
  }
};
