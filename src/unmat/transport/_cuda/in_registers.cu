// Balanced Sinkhorn on a problem small enough to stay in registers, with no exponential in most rounds.
// A grid of threads holds K = b exp((g0 - cost - top) / epsilon), TILE x TILE entries each, with every row's
// greatest at 1. Then g = g0 + epsilon log v, and a round is two products with K. When v would leave the
// range in which K has enough digits, that round's columns are totalled from the costs, and K is made anew,
// as it is when momentum carries v that far, or annealing changes epsilon.
// Small grids share a warp. Each thread has its own copy of the numbers of its rows and columns.
#include "transport/_cuda/stored.cuh"

struct GridArgs {
  i64 problems;
  i64 height;  // powers of two; a row of the grid is within a warp
  i64 width;
  double row_weight;  // if they are uniform
  double col_weight;
};

struct RegistersArgs {
  SolveArgs solve;
  StoredArgs stored;
  GridArgs grid;
  RoundsArgs rounds;
};

// Entries of K below 2^-126 are dropped. With a mass of 1, these bounds keep that from showing in any sum.
constexpr float MOST_SCALING = 0x1p40f, LEAST_SUM = 0x1p-60f;

template <class T>
struct alignas(16) Numbers {
  T at[TILE];
  DEVICE T& operator[](int k) { return at[k]; }
  DEVICE T operator[](int k) const { return at[k]; }
};

#define EACH(k) _Pragma("unroll") for (int k = 0; k < TILE; ++k)

DEVICE bool in_warp(bool flag) { return __ballot_sync(ALL_LANES, flag); }

struct Grid {
  const RegistersArgs& args;
  const int width = args.grid.width, size = width * args.grid.height, place = threadIdx.x & (size - 1);
  int across = place & (width - 1), down = place >> __popc(width - 1);
  const i64 problem = (i64(blockIdx.x) * blockDim.x + threadIdx.x) >> __popc(size - 1);
  double epsilon = last_epsilon();
  int parity = 0;
  float entries[TILE][TILE];

  DEVICE explicit Grid(const RegistersArgs& args) : args(args) {}

  DEVICE double last_epsilon() const {
    return args.rounds.epsilon * (args.solve.epsilon_scales && count(ROWS) ? args.solve.epsilon_scales[problem] : 1);
  }

  // Without this, the addresses of all the costs would be worked out once and held in registers.
  DEVICE void forget_addresses() { keep_in_register(across), keep_in_register(down); }

  DEVICE int count(Side side) const {
    return problem >= args.grid.problems ? 0 : side == ROWS ? args.solve.rows : args.solve.cols;
  }

  // Neighbouring threads take a row's Quads in turn.
  DEVICE int line(Side side, int k) const {
    return side == ROWS ? down * TILE + k : (k / 4 * width + across) * 4 + k % 4;
  }

  DEVICE i64 result_at(Side side, int k) const {
    return problem * (args.solve.rows + args.solve.cols + 2) + (side == ROWS ? 0 : args.solve.rows) + line(side, k);
  }

  DEVICE double uniform(Side side) const { return side == ROWS ? args.grid.row_weight : args.grid.col_weight; }

  DEVICE double weight(Side side, int k) const {
    if (line(side, k) >= count(side)) return 0;
    const double* given = side == ROWS ? args.solve.a : args.solve.b;
    const double weight = given ? given[problem * count(side) + line(side, k)] : uniform(side);
    return weight >= 0 && weight < INF ? weight : NOT_A_NUMBER;
  }

  // The rows' tops and the columns' g0 wait in shared memory, to leave the registers to K.
  DEVICE double& parked(Side side, int k) const {
    return reinterpret_cast<double*>(shared_memory())[(side * TILE + k) * blockDim.x + threadIdx.x];
  }

  // So do the weights, as shares of the mass. A share is 0 only if the weight was.
  DEVICE Numbers<float>& shares(Side side) const {
    return reinterpret_cast<Numbers<float>*>(shared_memory())[(4 + side) * blockDim.x + threadIdx.x];
  }

  // And the columns' momentum, in units of epsilon.
  DEVICE Numbers<float>& pushes() const {
    return reinterpret_cast<Numbers<float>*>(shared_memory())[6 * blockDim.x + threadIdx.x];
  }

  // Combines the numbers of all the threads that share each line of a side.
  template <Side SIDE, class T, class Combine>
  DEVICE void along(Numbers<T>& numbers, Combine combine) {
    const int stop = SIDE == ROWS ? width : min(size, 32);
#pragma unroll 1
    for (int distance = SIDE == ROWS ? 1 : width; distance < stop; distance *= 2)
      EACH(k) numbers[k] = combine(numbers[k], from_lane(numbers[k], distance));
    if (SIDE == ROWS || size <= 32) return;
    // Two sets used in turn: a fast warp can write one while a slow warp still reads the other.
    const int warps = size / 32;
    double* set = reinterpret_cast<double*>(shared_memory()) + (7 * size / 2 + (parity ^= 1) * warps * width) * TILE;
    Numbers<T>* of_warps = reinterpret_cast<Numbers<T>*>(set) + across;
    if (lane() < width) of_warps[threadIdx.x / 32 * width] = numbers;
    __syncthreads();
    numbers = of_warps[0];
#pragma unroll 1
    for (int warp = 1; warp < warps; ++warp) {
      const Numbers<T> other = of_warps[warp * width];
      EACH(k) numbers[k] = combine(numbers[k], other[k]);
    }
  }

  template <Side SIDE, class T>
  DEVICE void sum_along(Numbers<T>& numbers) { along<SIDE>(numbers, [](T x, T y) { return x + y; }); }

  template <class T>
  DEVICE T sum_of_columns(T own) const {
    for (int distance = 1; distance < width; distance *= 2) own += from_lane(own, distance);
    return own;
  }

  template <Side SIDE>
  DEVICE float& entry(int own, int other) { return SIDE == ROWS ? entries[own][other] : entries[other][own]; }

  template <Side SIDE>
  DEVICE Numbers<float> times(const Numbers<float>& scalings) {
    Numbers<float> sums = {};
    EACH(own) EACH(other) sums[own] += entry<SIDE>(own, other) * scalings[other];
    sum_along<SIDE>(sums);
    return sums;
  }

  DEVICE void load_costs(const Numbers<float>& a, const Numbers<float>& b) {
    const StoredArgs& stored = args.stored;
    const Cost* first = stored.costs + problem * stored.batch_stride + line(ROWS, 0) * stored.row_stride;
    const int rows = count(ROWS) - line(ROWS, 0);
    for (int j = 0; j < TILE; j += 4) {
      const Cost* cost = first + line(COLUMNS, j) * stored.col_stride;
      const int cols = count(COLUMNS) - line(COLUMNS, j);
      if (stored.aligned) {
        EACH(i) {
          const Quad quad = i < rows && cols > 0 ? *reinterpret_cast<const Quad*>(cost) : Quad{};
          for (int e = 0; e < 4; ++e) entries[i][j + e] = widened(quad.at[e]);
          cost += stored.row_stride;
        }
      } else {
        EACH(i) {
          for (int e = 0; e < 4; ++e)
            entries[i][j + e] = i < rows && e < cols ? widened(cost[e * stored.col_stride]) : 0;
          cost += stored.row_stride;
        }
      }
    }
    EACH(i) if (a[i] == 0) EACH(j) entries[i][j] = INF;
    EACH(j) if (b[j] == 0) EACH(i) entries[i][j] = INF;
  }

  // Turns the costs into terms relative to each line's greatest, and returns those tops.
  template <Side SIDE>
  DEVICE Numbers<double> exponentiate(const Numbers<double>& biases) {
    Numbers<double> tops;
    EACH(own) {
      tops[own] = -1.7976931348623157e308;
      EACH(other) tops[own] = greater(tops[own], biases[other] - entry<SIDE>(own, other));
    }
    along<SIDE>(tops, greater);
    const double rate = LOG2_E / epsilon;
    // The compiler cannot know this is 1. Otherwise it would keep all the differences above, as doubles.
    const float one = args.solve.team;
    EACH(own) EACH(other) {
      float& term = entry<SIDE>(own, other);
      term = power_of_two(float((biases[other] - term * one - tops[own]) * rate));
    }
    return tops;
  }

  DEVICE Numbers<double> biases(Side side, Numbers<double> potentials) const {
    double log_weight = logarithm(uniform(side));
    EACH(k) {
      if (args.solve.a) log_weight = logarithm(weight(side, k));
      potentials[k] = line(side, k) < count(side) ? potentials[k] + epsilon * log_weight : -INF;
    }
    return potentials;
  }

  static __device__ __noinline__ double logarithm(double x) { return log(x); }

  // A line with weight that can reach no other is infeasible.
  DEVICE double balancing(double top, float sum, float share) const {
    return share == 0 ? 0 : sum > 0 ? -(top + epsilon * logf(sum)) : NOT_A_NUMBER;
  }

  DEVICE Numbers<double> potentials(Side side, const Numbers<float>& v, const Numbers<float>& shares) {
    Numbers<double> found;
    if (side == COLUMNS) {
      EACH(j) found[j] = shares[j] == 0 ? 0 : parked(COLUMNS, j) + epsilon * logf(v[j]);
    } else {
      const Numbers<float> sums = times<ROWS>(v);
      EACH(i) found[i] = balancing(parked(ROWS, i), sums[i], shares[i]);
    }
    return found;
  }

  DEVICE void make_kernel(const Numbers<float>& a, const Numbers<float>& b) {
    forget_addresses();
    Numbers<double> anchors;
    EACH(j) anchors[j] = parked(COLUMNS, j);
    anchors = biases(COLUMNS, anchors);
    load_costs(a, b);
    const Numbers<double> tops = exponentiate<ROWS>(anchors);
    EACH(i) parked(ROWS, i) = tops[i];
  }
};

// Grids that share a warp take every step together, but keep only what each needed.
struct Solver {
  Grid grid;
  const SolveArgs& args;
  Numbers<float>&a = grid.shares(ROWS), &b = grid.shares(COLUMNS);
  Numbers<float> v;
  float error = 0, last_error = INF;
  int round = 0;
  Annealing annealing{};
  bool done = false, was_pushed = false, takes_back = false;
  bool is_retry = false;  // Its last error stays infinite, so that no round counts as slow.
  bool stale = false;  // K has to be made anew, about g and its push

  DEVICE double inverse_mass() const {
    double mass = 0;
    EACH(j) mass += grid.weight(COLUMNS, j);
    return 1 / grid.sum_of_columns(mass);
  }

  DEVICE explicit Solver(const RegistersArgs& whole) : grid(whole), args(whole.solve) {
    const double inverse = inverse_mass();
    const auto share = [&](double weight) { return weight == 0 ? 0 : float(greater(weight * inverse, 1e-36)); };
    EACH(k) a[k] = share(grid.weight(ROWS, k)), b[k] = share(grid.weight(COLUMNS, k));
  }

  DEVICE void begin() {
    EACH(k) {
      v[k] = 1, grid.pushes()[k] = 0;
      const double start = args.start && b[k] != 0 ? args.start[grid.result_at(COLUMNS, k)] : 0;
      grid.parked(COLUMNS, k) = fabs(start) < INF ? start : 0;
    }
  }

  // Returns whether the solve goes on.
  DEVICE bool end_round(float found) {
    error = found;
    done = round == args.last_round || (annealing.level == 0 ? !(error > args.tolerance) : error != error);
    round += !done;
    return !done;
  }

  // Sets the level and the pushes, for a grid that `goes_on` from a round in which its columns had this excess.
  // They are for the proposal, or for the present g if it `takes_back` the last ones. Returns whether the warp has any.
  template <class Excess>
  DEVICE bool accelerate(bool goes_on, Excess excess) {
    const Verdict verdict(error, last_error, was_pushed);
    if (goes_on) stale = annealing.advance(error, args.tolerance, args.last_round - round + 1, false, verdict.is_slow);
    takes_back = goes_on && verdict.is_setback;
    bool wanted = goes_on && !stale && verdict.is_slow && error < MOST_ERROR;
    const bool has_any = in_warp(wanted || takes_back);
    Numbers<float> pushes = {};
    if (has_any) {
      const Numbers<float> last = grid.pushes();
      float slope = 0;
      EACH(j) {
        const float pull = b[j] == 0 ? 0 : -fminf(excess(j), MOST_PULL), push = was_pushed ? last[j] : 0;
        slope += b[j] * pull * (push + pull);
        pushes[j] = push + float(1 + OVERSHOOT) * pull;
      }
      wanted &= grid.sum_of_columns(slope) > 0;
      EACH(j) pushes[j] = wanted ? pushes[j] : takes_back ? -last[j] : 0;
    }
    if (goes_on) grid.pushes() = pushes, was_pushed = wanted, last_error = takes_back || is_retry ? last_error : error;
    return has_any;
  }

  DEVICE void push_scalings(bool goes_on) {
    Numbers<float> pushed = grid.pushes();
    int strays = 0;
    EACH(j) {
      pushed[j] = v[j] * power_of_two(pushed[j] * float(LOG2_E));
      strays += !(pushed[j] < MOST_SCALING && pushed[j] > 1 / MOST_SCALING);
    }
    strays = grid.sum_of_columns(strays);
    if (goes_on && strays) stale = true;
    else if (goes_on) v = pushed;
  }

  DEVICE void move_anchors() {
    if (!stale) return;
    EACH(j) grid.parked(COLUMNS, j) += grid.epsilon * (logf(v[j]) + grid.pushes()[j]), v[j] = 1;
    grid.epsilon = grid.last_epsilon() * annealing.factor();
    stale = false;
  }

  // Returns false, having changed nothing, if the round has to be taken from the costs.
  DEVICE bool quick_round() {
    Numbers<float> u = grid.times<ROWS>(v), next;
    EACH(i) u[i] = a[i] == 0 ? 0 : a[i] * reciprocal(u[i]);
    const Numbers<float> sums = grid.times<COLUMNS>(u);
    float found = 0;
    EACH(j) {
      next[j] = b[j] == 0 ? 1 : b[j] * reciprocal(sums[j]);
      const bool in_range = sums[j] > LEAST_SUM && next[j] < MOST_SCALING && next[j] > 1 / MOST_SCALING;
      found += b[j] == 0 ? 0 : in_range ? fabsf(sums[j] * v[j] - b[j]) : float(INF);
    }
    found = grid.sum_of_columns(found);
    const bool goes_on = !done && found < float(INF) && end_round(found);
    const bool pushes = ACCELERATES && accelerate(goes_on, [&](int j) { return v[j] * reciprocal(next[j]) - 1; });
    if (goes_on && !takes_back) v = next;
    if (pushes) push_scalings(goes_on);
    return done || found < float(INF);
  }

  DEVICE void careful_round(bool needed) {
    grid.forget_addresses();
    const Numbers<double> biases = grid.biases(ROWS, grid.potentials(ROWS, v, a));
    grid.load_costs(a, b);
    grid.forget_addresses();
    Numbers<double> next = grid.exponentiate<COLUMNS>(biases);
    Numbers<float> ones;
    EACH(i) ones[i] = 1;
    const Numbers<float> sums = grid.times<COLUMNS>(ones);
    const Numbers<double> g = grid.potentials(COLUMNS, v, b);
    Numbers<float> excess;
    double found = 0;
    EACH(j) {
      next[j] = grid.balancing(next[j], sums[j], b[j]);
      const float exponent = (g[j] - next[j]) * (1 / grid.epsilon);
      found += grid.weight(COLUMNS, j) * fabsf(excess[j] = expm1f(exponent > 80 ? 80 : exponent));
    }
    found = grid.sum_of_columns(found) * inverse_mass();
    const bool goes_on = needed && end_round(found);
    if (ACCELERATES) accelerate(goes_on, [&](int j) { return excess[j]; });
    if (goes_on && !takes_back) EACH(j) grid.parked(COLUMNS, j) = next[j], v[j] = 1;
    stale |= ACCELERATES && goes_on;
  }

  DEVICE void finish() {
    grid.forget_addresses();
    const Numbers<double> f = grid.potentials(ROWS, v, a), g = grid.potentials(COLUMNS, v, b);
    // An error below the rounding of the potentials proves nothing.
    Numbers<float> of_rows = {};
    float of_columns = 0;
    EACH(k) {
      of_rows[0] += a[k] * rounding_of(f[k], grid.epsilon);
      of_columns += b[k] * rounding_of(g[k], grid.epsilon);
    }
    grid.sum_along<COLUMNS>(of_rows);
    error = greater(error, of_rows[0] + grid.sum_of_columns(of_columns));
    if (ACCELERATES && is_retry && !(round >= 0 && error <= args.tolerance)) return;
    const double failure = 0.0 * error;
    EACH(k) {
      if (grid.across == 0 && grid.line(ROWS, k) < grid.count(ROWS))
        args.result[grid.result_at(ROWS, k)] = f[k] + failure;
      if (grid.down == 0 && grid.line(COLUMNS, k) < grid.count(COLUMNS))
        args.result[grid.result_at(COLUMNS, k)] = g[k] + failure;
    }
    if (grid.place > 0 || !grid.count(ROWS)) return;
    double* ends = args.result + grid.result_at(COLUMNS, 0) + args.cols;
    ends[0] = error, ends[1] = round;
  }

  // Whether the warp takes a solve again with plain iterations, as _retry.py would. Its other grids get round -1.
  DEVICE bool starts_retry() {
    const bool is_short = !is_retry && error > args.tolerance;
    if (!in_warp(is_short)) return false;
    is_retry = true, done = !is_short, round = -done, last_error = INF, annealing = {};
    was_pushed = takes_back = stale = false;
    grid.epsilon = grid.last_epsilon();
    return true;
  }
};

extern "C" __global__ void __launch_bounds__(256, 2) sinkhorn_in_registers(const __grid_constant__ RegistersArgs args) {
  Solver solver(args);
  do {
    solver.begin();
    for (;;) {
      solver.grid.make_kernel(solver.a, solver.b);
      bool quick = true;
      while (in_warp(!solver.done) && !in_warp(!quick || solver.stale)) quick = solver.quick_round();
      if (in_warp(!quick)) solver.careful_round(!quick);
      else if (!in_warp(solver.stale)) break;
      solver.move_anchors();
    }
    solver.finish();
  } while (ACCELERATES && solver.starts_retry());
}
