// Dual ascent's updates, as in reference.py: a Newton step that cannot overshoot on each row and
// then on each column, and momentum on both. All of it is in doubles, because a slack is the small
// difference of numbers as large as the costs.
#include "transport/_cuda/state.cuh"

struct Ascent {
  enum { PREVIOUS = METHOD_ARRAYS, REACH, ARRAYS };
  static constexpr int PARTIAL_VALUES = 3;
  static constexpr bool LOGARITHMIC = false;
  static constexpr double LEVEL = 1e-12;

  static DEVICE double target(const Problem& problem, Side side, int line, double epsilon) {
    return epsilon * problem.array(WEIGHT, side)[line];
  }

  static DEVICE double margin(const Problem& problem, Side side, int line, double epsilon) {
    return problem.array(REACH, side)[line] * target(problem, side, line, epsilon);
  }

  // Of a line's slacks: the sum of the positive ones, how many are above -margin, and the greatest.
  struct Total {
    double own, floor, sum = 0, top = -INF;
    int count = 0;

    DEVICE Total(const Problem& problem, Side side, int line)
        : own(problem.array(POTENTIAL, side)[line]), floor(-margin(problem, side, line, problem.epsilon)) {}

    template <int COUNT>
    DEVICE void add(const double (&values)[COUNT]) {
      for (double value : values) {
        const double slack = value + own;
        if (!(slack <= 0)) sum += slack;  // which lets a NaN through
        count += slack > floor;
        top = greater(top, slack);
      }
    }

    DEVICE void merge(double other_sum, int other_count, double other_top) {
      sum += other_sum;
      count += other_count;
      top = greater(top, other_top);
    }

    DEVICE void merge_lane(int distance) {
      merge(from_lane(sum, distance), from_lane(count, distance), from_lane(top, distance));
    }

    template <class Number>
    DEVICE void merge(const Partials<Number>& partials, int piece, int line, double) {
      merge(partials.at(0, piece, line), partials.at(1, piece, line), partials.at(2, piece, line));
    }

    DEVICE void store(const Partials<double>& partials, int piece, int line) const {
      partials.at(0, piece, line) = sum;
      partials.at(1, piece, line) = count;
      partials.at(2, piece, line) = top;
    }
  };

  static DEVICE void place(Problem& problem, Side side, int line, double potential) {
    problem.array(POTENTIAL, side)[line] = problem.array(BIAS, side)[line] = potential;
  }

  static DEVICE void begin(Problem& problem) {
    problem.begin();
    int live[2] = {0, 0};
    for (int row : problem.share(ROWS)) live[ROWS] += problem.array(WEIGHT)[row] != 0;
    for (int column : problem.share(COLUMNS)) live[COLUMNS] += problem.array(WEIGHT, COLUMNS)[column] != 0;
    const Team::Counts counts = problem.team.count_both(live[ROWS], live[COLUMNS]);
    for (int s = 0; s < 2; ++s) {
      const Side side = Side(s);
      for (int line : problem.share(side)) {
        const double potential = problem.array(POTENTIAL, side)[line];
        problem.array(BIAS, side)[line] = problem.array(WEIGHT, side)[line] == 0 ? -INF : potential;
        problem.array(PREVIOUS, side)[line] = potential;
        problem.array(REACH, side)[line] = 1.0 / max(1, side == ROWS ? counts.second : counts.first);
      }
    }
  }

  struct Step { double move, shortfall; };

  // No slack outside the margin turns positive in a move of at most the margin, so the count bounds
  // the slope. The next margin is a share of the mean slack, or more if the line is moving fast.
  static DEVICE Step step(Problem& problem, Side side, int line, Total total, bool cold) {
    if (!(fabs(total.top) < INF) || total.sum != total.sum) return {NOT_A_NUMBER, NOT_A_NUMBER};
    const double wanted = target(problem, side, line, problem.epsilon), shortfall = wanted - total.sum;
    const double limit = margin(problem, side, line, problem.epsilon);
    if (cold) return {limit - total.top, shortfall};
    const double move =
        total.count == 0 ? limit - total.top : lesser(lesser(shortfall / total.count, wanted - total.top), limit);
    problem.array(REACH, side)[line] = lesser(1, greater(0.5 / max(total.count, 1), 2 * fabs(move) / wanted));
    return {move, shortfall};
  }

  // A round that holds f measures both marginals at one point, so only such a round can end the solve.
  template <class Totals>
  static DEVICE void update_rows(Problem& problem, i64 round, Totals total_of) {
    const bool cold = round == 0 && !problem.args.start;
    for (int row : problem.share(ROWS)) {
      if (problem.array(WEIGHT)[row] == 0) continue;
      const Step found = step(problem, ROWS, row, total_of(row), cold);
      problem.array(PROPOSAL)[row] = found.shortfall;
      if (!problem.progress.holding) place(problem, ROWS, row, problem.array(POTENTIAL)[row] + found.move);
    }
  }

  static DEVICE void extrapolate(Problem& problem, Side side, double share) {
    for (int line : problem.share(side)) {
      if (problem.array(WEIGHT, side)[line] == 0) continue;
      const double now = problem.array(side == ROWS ? POTENTIAL : PROPOSAL, side)[line];
      place(problem, side, line, now + share * (now - problem.array(PREVIOUS, side)[line]));
      problem.array(PREVIOUS, side)[line] = now;
    }
  }

  // Ends the round, and returns its error.
  template <class Totals>
  static DEVICE double update_columns(Problem& problem, i64 round, double tolerance, Totals total_of) {
    double error = 0, slope = 0;
    for (int row : problem.share(ROWS))
      if (problem.array(WEIGHT)[row] != 0) error += fabs(problem.array(PROPOSAL)[row]);
    for (int column : problem.share(COLUMNS)) {
      if (problem.array(WEIGHT, COLUMNS)[column] == 0) continue;
      const Step found = step(problem, COLUMNS, column, total_of(column), false);
      const double next = problem.array(POTENTIAL, COLUMNS)[column] + found.move;
      problem.array(PROPOSAL, COLUMNS)[column] = next;
      error += fabs(found.shortfall);
      const double heading = next - problem.array(PREVIOUS, COLUMNS)[column];
      const double wanted = target(problem, COLUMNS, column, problem.epsilon);
      slope += found.shortfall * heading - LEVEL * wanted * fabs(heading);
    }
    error = problem.relative(problem.team.sum(error)) / problem.epsilon;
    Progress& progress = problem.progress;
    const bool reached = problem.reached(error, tolerance);
    if (round == problem.args.last_round || error != error || (reached && progress.holding)) {
      problem.finish(round, error);
      return error;
    }
    progress.holding = reached || round + 1 == problem.args.last_round;
    // Momentum starts again when it points downhill, or epsilon changes.
    const bool anneals = problem.update() == ACCELERATED && problem.anneal(round, error, tolerance, true);
    const bool uphill = problem.team.sum(slope) > 0 && !anneals && problem.next_epsilon == problem.epsilon;
    progress.momentum = uphill ? progress.momentum + 1 : 0;
    const double share = max(progress.momentum - 1, 0) / (progress.momentum + 2.0);
    extrapolate(problem, ROWS, share);
    extrapolate(problem, COLUMNS, share);
    problem.team.sync();
    return error;
  }
};
