// Sinkhorn's update of the columns when other processes have the rest of the rows. It replaces update_potentials,
// in steps with an all-reduce between them. A column's total crosses the ranks as one exponential about a common shift.
#include "transport/_cuda/exchange.cuh"

enum Step { OFFER_SHIFTS, OFFER_TERMS, END_ROUND };

struct JoinArgs {
  double* shifts;  // [B, M]: the greatest of the ranks' totals, and then the whole one
  double* terms;  // [B, M]: this rank's, and then their sum
  double reach;  // the bound on a term's exponent about -g; or inf, about the shift
  i64 step;
};

struct ShardArgs {
  SolveArgs solve;
  ExchangeArgs exchange;
  RoundsArgs rounds;
  JoinArgs join;
};

// The totals over all ranks' rows, in the form that Sinkhorn's update reads.
struct Joined {
  const double* values;

  struct Total {
    double value;
    DEVICE double balancing(double) const { return -value; }
  };

  DEVICE auto totals(Side) const {
    return [values = values](int column) { return Total{values[column]}; };
  }
};

extern "C" __global__ void __launch_bounds__(256) update_shard_potentials(const __grid_constant__ ShardArgs args) {
  Problem problem(args.solve, args.rounds, nullptr);
  const int mode = args.exchange.modes[problem.number()];
  if (mode == DONE) return;
  problem.resume();
  const Exchange exchange{problem, args.exchange};
  const double epsilon = problem.epsilon, reach = args.join.reach;
  double* shifts = args.join.shifts + problem.number() * args.solve.cols;
  double* terms = args.join.terms + problem.number() * args.solve.cols;
  const auto shift_of = [&](int column) {
    const double shift = reach < INF ? -problem.array(POTENTIAL, COLUMNS)[column] : shifts[column];
    return fabs(shift) < INF ? shift : 0;
  };

  if (args.join.step == END_ROUND) {
    for (int column : problem.share(COLUMNS)) shifts[column] = shift_of(column) + epsilon * log(terms[column]);
    exchange.end_round(Joined{shifts}, mode, args.rounds.first_round);
    return;
  }
  const auto total_of = exchange.totals(COLUMNS);
  for (int column : problem.share(COLUMNS)) {
    const double own = problem.array(WEIGHT, COLUMNS)[column] == 0 ? -INF : -total_of(column).balancing(epsilon);
    if (args.join.step == OFFER_SHIFTS) {
      shifts[column] = own;
    } else {  // In this order the bounds keep a NaN, which the sum then takes to every rank.
      terms[column] = exp(lesser(greater((own - shift_of(column)) / epsilon, -reach), reach));
    }
  }
}
