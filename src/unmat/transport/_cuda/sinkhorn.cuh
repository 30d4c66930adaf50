// Sinkhorn's updates, as in reference.py. A round sets f from g, measures the columns' error, and
// then either stops or sets g from f. Potentials are doubles; only exponents are rounded to Real.
#include "transport/_cuda/state.cuh"

using Real = REAL;

struct Sinkhorn {
  enum { LOG_WEIGHT = METHOD_ARRAYS, PUSH, ARRAYS };
  static constexpr int PARTIAL_VALUES = 2;
  static constexpr bool LOGARITHMIC = true;

  // The sum of exp(value / epsilon) over a line, as `sum` times the term of `top`.
  struct Total {
    double rate, top = -1.7976931348623157e308;
    Real sum = 0;

    DEVICE Total(const Problem& problem, Side, int) : rate(LOG2_E / problem.epsilon) {}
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
      Real part = 0;  // One by one, the small terms of a long line would be rounded away.
      for (double value : values) part += term(value);
      sum += part;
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

  static DEVICE double damping(const Problem& problem, Side side) {
    return 1 / (1 + problem.epsilon * problem.inverse_relax(side));
  }

  // A line that can reach no other is infeasible, unless the marginals are relaxed.
  static DEVICE double damped(const Problem& problem, Side side, double balancing) {
    if (problem.inverse_relax(side) > 0) return damping(problem, side) * balancing;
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
        set_bias(problem, side, line, problem.array(POTENTIAL, side)[line], problem.epsilon);
      }
    }
  }

  template <class Totals>
  static DEVICE void update_rows(Problem& problem, i64, Totals total_of) {
    for (int row : problem.share(ROWS)) {
      if (problem.array(WEIGHT)[row] == 0) continue;
      const double f = damped(problem, ROWS, total_of(row).balancing(problem.epsilon));
      problem.array(POTENTIAL)[row] = f;
      set_bias(problem, ROWS, row, f, problem.epsilon);
    }
  }

  // A column's sum over what it should be, less 1
  static DEVICE Real excess_of(double g, double next, double inverse_unit) {
    const Real exponent = next == g ? 0 : Real((g - next) * inverse_unit);
    return expm1(exponent > 80 ? Real(80) : exponent);
  }

  // Returns the error of the current g. The next round's bias is written at once, so that the
  // barrier of the sum also publishes it.
  template <class Balancing>
  static DEVICE double propose_columns(Problem& problem, Balancing balancing_of) {
    const double inverse_unit = 1 / problem.epsilon + problem.inverse_relax(COLUMNS);
    double error = 0;
    for (int column : problem.share(COLUMNS)) {
      const double weight = problem.array(WEIGHT, COLUMNS)[column], g = problem.array(POTENTIAL, COLUMNS)[column];
      if (weight == 0) continue;
      const double next = damped(problem, COLUMNS, balancing_of(column, g, weight));
      error += weight * fabs(excess_of(g, next, inverse_unit));
      problem.array(PROPOSAL, COLUMNS)[column] = next;
      set_bias(problem, COLUMNS, column, next, problem.next_epsilon);
    }
    return problem.relative(problem.team.sum(error));
  }

  // The best move along (f + c, g - c), which the relaxed updates take relax / epsilon rounds to find.
  static DEVICE double translation(Problem& problem) {
    const double inverse_relax = problem.inverse_relax(COLUMNS), epsilon = problem.epsilon;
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
    return fabs(gap) > rounding && fabs(gap) < INF ? gap / (problem.inverse_relax(ROWS) + inverse_relax) : 0;
  }

  // Adds this round's pull to the momentum, and returns whether that still points uphill.
  static DEVICE bool gather_momentum(Problem& problem, double inverse_unit) {
    double slope = 0;
#pragma unroll 1
    for (int column : problem.share(COLUMNS)) {
      const double weight = problem.array(WEIGHT, COLUMNS)[column], g = problem.array(POTENTIAL, COLUMNS)[column];
      if (weight == 0) continue;
      const double pull = -fmin(excess_of(g, problem.array(PROPOSAL, COLUMNS)[column], inverse_unit), Real(MOST_PULL));
      const double push = problem.progress.momentum ? problem.array(PUSH, COLUMNS)[column] : 0;
      slope += weight * pull * (push + pull);
      problem.array(PUSH, COLUMNS)[column] = push + (1 + OVERSHOOT) * pull;
    }
    return problem.team.sum(slope) > 0;
  }

  static DEVICE void accept_columns(Problem& problem, i64 round, double error, double tolerance) {
    Progress& progress = problem.progress;
    const bool symmetric = problem.update() == SYMMETRIC;
    const bool relaxed = problem.inverse_relax(ROWS) + problem.inverse_relax(COLUMNS) > 0;
    const double shift = relaxed && !symmetric ? translation(problem) : 0;
    bool moves = relaxed || symmetric, takes_back = false;  // from the proposal, whose bias is written
    double unit = 0;
    if (problem.update() == ACCELERATED) {
      const double inverse_unit = 1 / problem.epsilon + problem.inverse_relax(COLUMNS);
      const Verdict verdict(error, progress.last_error, progress.momentum);
      const bool anneals = problem.anneal(round, error, tolerance, false, verdict.is_slow);
      const bool pushes = !anneals && verdict.is_slow && error < MOST_ERROR && gather_momentum(problem, inverse_unit);
      progress.momentum = pushes ? progress.momentum + 1 : 0;
      if (!(takes_back = verdict.is_setback)) progress.last_error = error;
      moves |= anneals || pushes || takes_back;
      unit = 1 / inverse_unit;
    }
#pragma unroll 1
    for (int column : problem.share(COLUMNS)) {
      if (problem.array(WEIGHT, COLUMNS)[column] == 0) continue;
      double g = problem.array(PROPOSAL, COLUMNS)[column] - shift;
      if (progress.momentum) g += unit * problem.array(PUSH, COLUMNS)[column];
      if (takes_back) g = problem.array(POTENTIAL, COLUMNS)[column] - unit * problem.array(PUSH, COLUMNS)[column];
      if (symmetric) g = (problem.array(POTENTIAL, COLUMNS)[column] + 2 * problem.array(POTENTIAL, ROWS)[column] + g) / 4;
      problem.array(POTENTIAL, COLUMNS)[column] = g;
      if (moves) set_bias(problem, COLUMNS, column, g, problem.next_epsilon);
    }
    if (moves) problem.team.sync();
  }

  // An error below the rounding of the potentials proves nothing, so that is the least it reports.
  static DEVICE void finish(Problem& problem, i64 round, double error) {
    double rounding = 0;
    for (int s = 0; s < 2; ++s)
      for (int line : problem.share(Side(s))) {
        const double potential = problem.array(POTENTIAL, Side(s))[line], inverse_relax = problem.inverse_relax(Side(s));
        const double kept = inverse_relax > 0 ? exp(lesser(-potential * inverse_relax, 0)) : 1;
        rounding += problem.array(WEIGHT, Side(s))[line] * kept * rounding_of(potential, problem.epsilon);
      }
    problem.finish(round, greater(error, problem.relative(problem.team.sum(rounding))));
  }

  static DEVICE bool ends(const Problem& problem, i64 round, double error, double tolerance) {
    return round == problem.args.last_round || error != error || problem.reached(error, tolerance);
  }

  template <class Totals>
  static DEVICE double propose_from_totals(Problem& problem, Totals total_of) {
    return propose_columns(problem, [&](int column, double, double) {
      return total_of(column).balancing(problem.epsilon);
    });
  }

  // Ends the round, and returns its error.
  template <class Totals>
  static DEVICE double update_columns(Problem& problem, i64 round, double tolerance, Totals total_of) {
    const double error = propose_from_totals(problem, total_of);
    if (ends(problem, round, error, tolerance)) finish(problem, round, error);
    else accept_columns(problem, round, error, tolerance);
    return error;
  }
};
