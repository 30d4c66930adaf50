// What a solver keeps for one problem. Rows and columns are both "lines", numbered rows first.
// A line belongs to one thread of the team for the whole solve, so its own numbers need no barrier.
#include "transport/_cuda/annealing.cuh"

#define NOT_A_NUMBER __longlong_as_double(0x7ff8000000000000LL)
constexpr double LOG2_E = 1.4426950408889634;

// The share of a line's mass that the rounding of its potential can misplace, in Sinkhorn's plan.
DEVICE double rounding_of(double potential, double epsilon) { return lesser(1, fabs(potential) * (0x1p-53 / epsilon)); }

enum Side { ROWS, COLUMNS };
DEVICE Side opposite(Side side) { return Side(1 - side); }

struct SolveArgs {
  double* result;  // [B, N + M + 2]: f, g, the marginal error and the iterations
  const double* a;  // null for uniform weights
  const double* b;
  const double* epsilon_scales;  // [B], or null
  const double* start;  // an earlier result, or null
  double* workspace;  // `words` for each problem
  u64* mailboxes;
  i64 words;
  i64 rows;
  i64 cols;
  i64 team;
  i64 last_round;
  i64 update;
  double row_inverse_relax;
  double col_inverse_relax;
  double tolerance;
};

// The rounds of one launch, which share an epsilon.
struct RoundsArgs {
  i64 first_round;
  i64 stop_round;
  i64 may_stop;  // the schedule has reached its last epsilon
  double epsilon;
  double next_epsilon;
};

// What a launch leaves for the next, at the start of the problem's workspace.
struct Progress {
  double mass;
  u64 seen, seen_other;
  int parity;
  int done;
  int is_short;  // of the tolerance, when it was done
  int is_retry;
  int holding;  // dual ascent's
  int momentum;  // the rounds for which it has been kept
  float last_error;
  Annealing annealing;
};
constexpr int PROGRESS_WORDS = 8;
static_assert(sizeof(Progress) <= 8 * PROGRESS_WORDS);

// A line's bias is what the other side adds to its negated costs: -inf if it takes no part.
// The two methods name the arrays after these as they need.
enum Array { WEIGHT, POTENTIAL, BIAS, PROPOSAL, METHOD_ARRAYS };

struct Problem {
  const SolveArgs& args;
  const RoundsArgs& rounds;
  Team team;
  double* arrays;
  Progress progress{};
  double epsilon, next_epsilon;  // the problem's own, in this round and the next

  // Without `on_chip`, the arrays are in the workspace, where they outlast the launch.
  DEVICE Problem(const SolveArgs& args, const RoundsArgs& rounds, double* on_chip)
      : args(args), rounds(rounds), team(args.team, args.mailboxes),
        arrays(on_chip ? on_chip : words() + PROGRESS_WORDS) {}

  DEVICE void set_epsilon() {
    const double scale = args.epsilon_scales ? args.epsilon_scales[number()] : 1;
    epsilon = rounds.epsilon * scale * progress.annealing.factor();
    next_epsilon = rounds.next_epsilon * scale * progress.annealing.factor();
  }

  // Ends a round of an accelerated solve, and returns whether epsilon changed. A `tolerance` above the caller's
  // is the error of the products, and no level can be asked for less.
  DEVICE bool anneal(i64 round, double error, double tolerance, bool quadratic, bool is_slow = true) {
    tolerance = tolerance > args.tolerance ? tolerance / (quadratic ? ASCENT_GOAL : 1) : args.tolerance;
    const bool changes = progress.annealing.advance(error, tolerance, args.last_round - round, quadratic, is_slow);
    if (changes) set_epsilon();
    return changes;
  }

  DEVICE i64 update() const { return progress.is_retry ? PLAIN : args.update; }

  // After a solve that took one launch: whether to take it again with plain iterations, as _retry.py would.
  DEVICE bool starts_retry() {
    if (!progress.is_short || update() == PLAIN) return false;
    progress = {};
    progress.is_retry = true;
    team.sync();
    return true;
  }

  DEVICE i64 number() const { return blockIdx.x / u32(args.team); }
  DEVICE double* words() const { return args.workspace + number() * args.words; }
  DEVICE int count(Side side) const { return side == ROWS ? args.rows : args.cols; }
  DEVICE double inverse_relax(Side side) const { return side == ROWS ? args.row_inverse_relax : args.col_inverse_relax; }
  DEVICE int first(Side side) const { return side == ROWS ? 0 : args.rows; }
  DEVICE i64 lines() const { return args.rows + args.cols; }
  DEVICE double* result() const { return args.result + number() * (lines() + 2); }
  DEVICE Share share(Side side) { return team.share(count(side)); }
  DEVICE double* array(int which, Side side = ROWS) const { return arrays + which * lines() + first(side); }

  // Reads the weights and the start. An invalid weight becomes NaN, which ends the solve.
  DEVICE void begin() {
    double mass = 0;
    bool has_row = false;
    for (int s = 0; s < 2; ++s) {
      const Side side = Side(s);
      const double* weights = side == ROWS ? args.a : args.b;
      for (int line : share(side)) {
        double weight = weights ? weights[number() * count(side) + line] : 1.0 / count(side);
        if (!(weight >= 0 && weight < INF)) weight = NOT_A_NUMBER;
        const double start = args.start ? args.start[number() * (lines() + 2) + first(side) + line] : 0;
        array(WEIGHT, side)[line] = weight;
        array(POTENTIAL, side)[line] = weight > 0 && fabs(start) < INF ? start : 0;
        mass += side == COLUMNS ? weight : 0 * weight;
        has_row |= side == ROWS && weight > 0;
      }
    }
    progress.mass = team.sum(mass);
    // Rows that keep their constraint cannot send their mass nowhere.
    if (progress.mass == 0 && args.row_inverse_relax == 0 && team.any(has_row)) progress.mass = NOT_A_NUMBER;
    progress.last_error = INF;
    set_epsilon();
  }

  DEVICE double relative(double error) const { return progress.mass == 0 ? 0 : error / progress.mass; }

  DEVICE bool reached(double error, double tolerance) const {
    return rounds.may_stop && progress.annealing.level == 0 && error <= tolerance;
  }

  DEVICE void finish(i64 round, double error) {
    progress.done = true, progress.is_short = error > args.tolerance;
    if (progress.is_retry && !(error <= args.tolerance)) return;
    double* result = this->result();
    for (int s = 0; s < 2; ++s)
      for (int line : share(Side(s)))
        result[first(Side(s)) + line] = error == error ? array(POTENTIAL, Side(s))[line] : NOT_A_NUMBER;
    if (team.rank() == 0) {
      result[lines()] = error;
      result[lines() + 1] = round;
    }
  }

  // The team must have met since `resume`, or a late block could read what this writes.
  DEVICE void suspend() {
    progress.seen = team.seen;
    progress.seen_other = team.seen_other;
    progress.parity = team.parity;
    if (team.rank() == 0) *reinterpret_cast<Progress*>(words()) = progress;
  }

  DEVICE void resume() {
    progress = *reinterpret_cast<const Progress*>(words());
    team.seen = progress.seen;
    team.seen_other = progress.seen_other;
    team.parity = progress.parity;
    set_epsilon();
  }
};

// What a pass over the costs found for each piece of each line: [values, pieces, lines].
template <class Number>
struct Partials {
  Number* numbers;
  int pieces, lines;
  DEVICE Number& at(int value, int piece, int line) const {
    return numbers[(i64(value) * pieces + piece) * lines + line];
  }
};

// Returns the function that gives a line's total from its pieces.
template <class Method, class Number>
DEVICE auto merged(const Problem& problem, Side side, Partials<Number> partials, double unit = 1) {
  return [&problem, side, partials, unit](int line) {
    typename Method::Total total(problem, side, line);
#pragma unroll 4
    for (int piece = 0; piece < partials.pieces; ++piece) total.merge(partials, piece, line, unit);
    return total;
  };
}

template <class T>
DEVICE T from_lane(T x, int distance) { return __shfl_xor_sync(ALL_LANES, x, distance); }
