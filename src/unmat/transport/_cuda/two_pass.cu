// Either method on stored costs, with a pass over them for each side of each round.
// One team of blocks takes a problem through all the rounds of one epsilon.
#include "transport/_cuda/ascent.cuh"
#include "transport/_cuda/stored.cuh"
#include "transport/_cuda/sinkhorn.cuh"

struct TwoPassArgs {
  SolveArgs solve;
  StoredArgs stored;
  RoundsArgs rounds;
};

extern "C" __global__ void __launch_bounds__(512, 1) transport_two_pass(const __grid_constant__ TwoPassArgs args) {
  Problem problem(args.solve, args.rounds, on_chip<double>(args.stored.arrays_at));
  const Matrix matrix = place_costs(problem, args.stored);
  do {
    if (!enter<METHOD>(problem)) return;
    for (i64 round = args.rounds.first_round; round < args.rounds.stop_round && !problem.progress.done; ++round) {
      METHOD::update_rows(problem, round, reduce_lines<METHOD>(problem, args.stored, matrix, ROWS));
      problem.team.sync();
      const auto totals = reduce_lines<METHOD>(problem, args.stored, matrix, COLUMNS);
      METHOD::update_columns(problem, round, args.solve.tolerance, totals);
    }
  } while (problem.starts_retry());
  if (!args.rounds.may_stop) problem.suspend();
}
