// How a solve with a tolerance chooses its epsilon and its momentum, by the rules of _annealing.py.
#include "_core/_cuda/groups.cuh"

enum Update { PLAIN, ACCELERATED, SYMMETRIC };

constexpr int HEATING = 2, MOST_LEVELS = 10, FIRST_ROUNDS = 3, ROUNDS_A_LEVEL = 16;
constexpr int SINKHORN_PATIENCE = 8, ASCENT_PATIENCE = 100;
constexpr float SINKHORN_GOAL = 4, ASCENT_GOAL = 0.5f, LEAST_TOLERANCE = 2.5e-4f;
constexpr float SLOW = 0.45f, SETBACK = 2, MOST_ERROR = 2.001f, MOST_PULL = 30;
constexpr double OVERSHOOT = 0.8;

// Of a round of Sinkhorn's: whether to take the last push back, and whether plain steps would be too slow.
struct Verdict {
  bool is_setback, is_slow;
  DEVICE Verdict(float error, float last_error, bool was_pushed)
      : is_setback(was_pushed && error > SETBACK * last_error), is_slow(!is_setback && error > SLOW * last_error) {}
};

struct Annealing {
  int level, age;
  int has_cooled;

  DEVICE double factor() const { return 1 << 2 * level; }

  // Ends a round, and returns whether the level changed.
  DEVICE bool advance(float error, float tolerance, int rounds_left, bool quadratic, bool is_slow) {
    const float goal = (quadratic ? ASCENT_GOAL : SINKHORN_GOAL) * fmaxf(tolerance, LEAST_TOLERANCE);
    const int patience = quadratic ? ASCENT_PATIENCE : SINKHORN_PATIENCE;
    ++age;
    const bool cools = level > 0 && (error < goal || i64(age) * level >= rounds_left);
    const bool lags = age >= FIRST_ROUNDS && error > goal && error * age * age > patience;
    const bool has_room = level < MOST_LEVELS && ROUNDS_A_LEVEL * (level + HEATING) <= rounds_left;
    if (!cools && !(is_slow && lags && has_room && !has_cooled)) return false;
    level += cools ? -1 : HEATING;
    has_cooled |= cools;
    age = 0;
    return true;
  }
};
