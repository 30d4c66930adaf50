// Sinkhorn's updates, as in reference.py. A round sets f from g, measures the columns' error, and
// then either stops or sets g from f. Potentials are doubles; only exponents are rounded to Real.
#include "transport/_cuda/state.cuh"

using Real = REAL;

struct Sinkhorn {
  enum { LOG_WEIGHT = METHOD_ARRAYS, ARRAYS };
  static constexpr int PARTIAL_VALUES = 2;
  static constexpr bool LOGARITHMIC = true;

  // The sum of exp(value / epsilon) over a line, as `sum` times the term of `top`.
  struct Total {
    double rate, top = -1.7976931348623157e308;
    Real sum = 0;

    DEVICE Total(const Problem& problem, Side, int) : rate(LOG2_E / problem.rounds.epsilon) {}
    DEVICE Real term(double value) const { return power_of_two(Real((value - top) * rate)); }

    DEVICE void raise(double value) {
      const double old = top;
      top = greater(top, value);
      sum *= term(old);
    }

    template <int COUNT>
    DEVICE void add(const double (&values)[COUNT]) {
      double highest = top;
      for (double value : values) highest = greater(highest, value);
      raise(highest);
      for (double value : values) sum += term(value);
    }

    DEVICE void merge(double other_top, Real other_sum) {
      raise(other_top);
      sum += other_sum * term(other_top);
    }

    DEVICE void merge_lane(int distance) { merge(from_lane(top, distance), from_lane(sum, distance)); }

    template <class Number>
    DEVICE void merge(const Partials<Number>& partials, int piece, int line, double unit) {
      merge(partials.at(0, piece, line) * unit, partials.at(1, piece, line));
    }

    DEVICE void store(const Partials<double>& partials, int piece, int line) const {
      partials.at(0, piece, line) = top;
      partials.at(1, piece, line) = sum;
    }

    // The potential that would give the line exactly its weight.
    DEVICE double balancing(double epsilon) const { return -(top + epsilon * log(sum)); }
  };

  static DEVICE double damping(const Problem& problem) {
    return 1 / (1 + problem.rounds.epsilon * problem.args.inverse_relax);
  }

  // A line that can reach no other is infeasible, unless the marginals are relaxed.
  static DEVICE double damped(const Problem& problem, double balancing) {
    if (problem.args.inverse_relax > 0) return damping(problem) * balancing;
    return balancing == INF ? NOT_A_NUMBER : balancing;
  }

  static DEVICE void set_bias(Problem& problem, Side side, int line, double potential, double epsilon) {
    const double log_weight = problem.array(LOG_WEIGHT, side)[line];
    problem.array(BIAS, side)[line] = potential == INF ? -INF : potential + epsilon * log_weight;
  }

  static DEVICE void begin(Problem& problem) {
    problem.begin();
    for (int s = 0; s < 2; ++s) {
      const Side side = Side(s);
      for (int line : problem.share(side)) {
        problem.array(LOG_WEIGHT, side)[line] = log(problem.array(WEIGHT, side)[line]);
        set_bias(problem, side, line, problem.array(POTENTIAL, side)[line], problem.rounds.epsilon);
      }
    }
  }

  template <class Totals>
  static DEVICE void update_rows(Problem& problem, i64, Totals total_of) {
    for (int row : problem.share(ROWS)) {
      if (problem.array(WEIGHT)[row] == 0) continue;
      const double f = damped(problem, total_of(row).balancing(problem.rounds.epsilon));
      problem.array(POTENTIAL)[row] = f;
      set_bias(problem, ROWS, row, f, problem.rounds.epsilon);
    }
  }

  // Returns the error of the current g. The next round's bias is written at once, so that the
  // barrier of the sum also publishes it.
  template <class Balancing>
  static DEVICE double propose_columns(Problem& problem, Balancing balancing_of) {
    const double inverse_scale = 1 / problem.rounds.epsilon + problem.args.inverse_relax;
    double error = 0;
    for (int column : problem.share(COLUMNS)) {
      const double weight = problem.array(WEIGHT, COLUMNS)[column], g = problem.array(POTENTIAL, COLUMNS)[column];
      if (weight == 0) continue;
      const double next = damped(problem, balancing_of(column, g, weight));
      const Real excess = next == g ? 0 : Real((g - next) * inverse_scale);
      error += weight * fabs(expm1(excess > 80 ? Real(80) : excess));
      problem.array(PROPOSAL, COLUMNS)[column] = next;
      set_bias(problem, COLUMNS, column, next, problem.rounds.next_epsilon);
    }
    return problem.relative(problem.team.sum(error));
  }

  // The best move along (f + c, g - c), which the relaxed updates take relax / epsilon rounds to find.
  static DEVICE double translation(Problem& problem) {
    const double inverse_relax = problem.args.inverse_relax, epsilon = problem.rounds.epsilon;
    double moved = 0, wanted = 0;
    for (int column : problem.share(COLUMNS)) {
      const double weight = problem.array(WEIGHT, COLUMNS)[column], next = problem.array(PROPOSAL, COLUMNS)[column];
      if (weight == 0 || next == INF) continue;
      moved += weight * exp((problem.array(POTENTIAL, COLUMNS)[column] - next) / epsilon - next * inverse_relax);
      wanted += weight * exp(-next * inverse_relax);
    }
    moved = problem.team.sum(moved);
    const double gap = log(moved / problem.team.sum(wanted));
    // A large relax would turn the rounding of a settled gap into a large move.
    const double rounding = sizeof(Real) == 4 ? 4e-6 : 1e-14;
    return fabs(gap) > rounding && fabs(gap) < INF ? gap / (2 * inverse_relax) : 0;
  }

  static DEVICE void accept_columns(Problem& problem) {
    const bool relaxed = problem.args.inverse_relax > 0;
    const double shift = relaxed ? translation(problem) : 0;
    for (int column : problem.share(COLUMNS)) {
      if (problem.array(WEIGHT, COLUMNS)[column] == 0) continue;
      const double g = problem.array(PROPOSAL, COLUMNS)[column] - shift;
      problem.array(POTENTIAL, COLUMNS)[column] = g;
      if (relaxed) set_bias(problem, COLUMNS, column, g, problem.rounds.next_epsilon);
    }
    if (relaxed) problem.team.sync();
  }

  // An error below the rounding of the potentials proves nothing, so that is the least it reports.
  static DEVICE void finish(Problem& problem, i64 round, double error) {
    double rounding = 0;
    for (int s = 0; s < 2; ++s)
      for (int line : problem.share(Side(s))) {
        const double potential = problem.array(POTENTIAL, Side(s))[line], inverse_relax = problem.args.inverse_relax;
        const double kept = inverse_relax > 0 ? exp(lesser(-potential * inverse_relax, 0)) : 1;
        rounding += problem.array(WEIGHT, Side(s))[line] * kept * rounding_of(potential, problem.rounds.epsilon);
      }
    problem.finish(round, greater(error, problem.relative(problem.team.sum(rounding))));
  }

  static DEVICE bool ends(const Problem& problem, i64 round, double error, double tolerance) {
    return round == problem.args.last_round || error != error || problem.reached(error, tolerance);
  }

  template <class Totals>
  static DEVICE double propose_from_totals(Problem& problem, Totals total_of) {
    return propose_columns(problem, [&](int column, double, double) {
      return total_of(column).balancing(problem.rounds.epsilon);
    });
  }

  // Ends the round, and returns its error.
  template <class Totals>
  static DEVICE double update_columns(Problem& problem, i64 round, double tolerance, Totals total_of) {
    const double error = propose_from_totals(problem, total_of);
    if (ends(problem, round, error, tolerance)) finish(problem, round, error);
    else accept_columns(problem);
    return error;
  }
};
