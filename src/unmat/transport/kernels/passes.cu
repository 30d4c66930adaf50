// Either method on stored costs, with a pass over them for each side of each round.
// One team of blocks takes a problem through all the rounds of one epsilon.
#include "transport/kernels/ascent.cuh"
#include "transport/kernels/lines.cuh"
#include "transport/kernels/sinkhorn.cuh"

struct PassesTask {
  SolveTask solve;
  StoredTask stored;
  RoundsTask rounds;
};

extern "C" __global__ void __launch_bounds__(512, 1) transport_by_passes(const __grid_constant__ PassesTask task) {
  Problem problem(task.solve, task.rounds, on_chip<double>(task.stored.arrays_at));
  const Matrix matrix = place_costs(problem, task.stored);
  if (!enter<METHOD>(problem)) return;
  for (i64 round = task.rounds.first_round; round < task.rounds.stop_round && !problem.progress.done; ++round) {
    METHOD::update_rows(problem, round, total_lines<METHOD>(problem, task.stored, matrix, ROWS));
    problem.team.sync();
    const auto totals = total_lines<METHOD>(problem, task.stored, matrix, COLUMNS);
    METHOD::update_columns(problem, round, task.solve.tolerance, totals);
  }
  if (!task.rounds.may_stop) problem.suspend();
}
