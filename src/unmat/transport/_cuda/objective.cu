// Sinkhorn's objective as _objective.py has it, in one launch. A team of blocks takes a problem.
#include "transport/_cuda/c_transform.cuh"

constexpr int THREADS = 256;
constexpr double SWAMPED = 0x1p-5, MASS_ROUNDING = 1e-6;

struct ObjectiveArgs {
  LinesArgs rows;  // Its potentials are the solution's g, which its f is just before.
  const double* row_weights;  // or null
  void* values;
  u64* mailboxes;
  i64 team_blocks;
  i64 wide;  // the values are doubles, not floats
  double row_relax;  // or inf
  double col_relax;
  double noise;  // in a potential, over epsilon
};

// What a potential earns under the marginal's constraint or penalty
DEVICE double conjugate(double potential, double relax) {
  return relax == INF ? potential : -relax * expm1(-potential / relax);
}

// A row's part of the objective, from its soft minimum, with no two terms of epsilon's size that cancel
DEVICE double slope_of_row(double minimum, double mass, double epsilon, double relax) {
  if (relax == INF) return minimum + epsilon * (mass - 1 - log(mass));
  const double lost = mass == 0 ? 0 : expm1(-(minimum + relax * log(mass)) / (relax + epsilon));
  return conjugate((minimum - epsilon * log(mass)) / (1 + epsilon / relax), relax) - epsilon * mass * lost;
}

// The weighted sum of a function of g
template <class Value>
DEVICE double over_columns(Team& team, const Line& line, Value value) {
  const double* g = line.args.potentials + line.problem * line.args.potentials_stride;
  double sum = 0;
  for (int j : team.share(line.args.length)) sum += line.weight(j) == 0 ? 0 : line.weight(j) * value(g[j]);
  return team.sum(sum) / (line.args.weights ? 1 : line.args.length);
}

extern "C" __global__ void __launch_bounds__(THREADS) sinkhorn_objective(const __grid_constant__ ObjectiveArgs args) {
  Team team(args.team_blocks, args.mailboxes);
  const LinesArgs& all = args.rows;
  const i64 problem = blockIdx.x / u32(args.team_blocks);
  const Line first{all, problem * all.lines};
  const double epsilon = first.epsilon(), *f = all.potentials + problem * all.potentials_stride - all.lines;
  const auto weight_of_row = [&](int i) {
    return args.row_weights ? args.row_weights[first.number + i] : 1.0 / all.lines;
  };

  double mass = all.weights ? over_columns(team, first, [](double) { return 1.0; }) : 1, value = 0;
  const double of_columns =
      over_columns(team, first, [&](double potential) { return conjugate(potential, args.col_relax); });
  for (int i : team.share(all.lines)) {
    const double kept = args.row_relax == INF ? 1 : exp(-f[i] / args.row_relax);
    if (weight_of_row(i) != 0) value += weight_of_row(i) * (conjugate(f[i], args.row_relax) - epsilon * (kept - mass));
  }
  value = team.sum(value) + of_columns;

  if (fabs(value) < SWAMPED * epsilon * mass) {
    const double softest = lesser(args.row_relax, args.col_relax), shift = softest == INF ? of_columns / mass : 0;
    const double noise = args.noise * lesser(epsilon, softest);
    const auto without_noise = [=](double potential) { return fabs(potential - shift) <= noise ? 0 : potential - shift; };
    mass = fabs(mass - 1) < MASS_ROUNDING ? 1 : mass, value = 0;
    for (int i = team.warp(); i < all.lines; i += team.warps()) {
      if (weight_of_row(i) == 0) continue;
      const double minimum = Line{all, first.number + i}.transform(without_noise).minimum;
      if (lane() == 0) value += weight_of_row(i) * slope_of_row(minimum, mass, epsilon, args.row_relax);
    }
    value = team.sum(value);
    value += over_columns(team, first,
                          [&](double potential) { return conjugate(without_noise(potential), args.col_relax); });
  }
  if (team.rank()) return;
  if (args.wide) static_cast<double*>(args.values)[problem] = value;
  else static_cast<float*>(args.values)[problem] = value;
}
