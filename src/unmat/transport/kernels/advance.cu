// The vector work between two Tensor Core passes (flash.py or hopper.cu): merges the last pass's partial totals,
// updates that side, and writes what the next pass reads.
#include "transport/kernels/exchange.cuh"

struct StageTask {
  i64 stage;  // a Side, or -1 to begin
};

struct AdvanceTask {
  SolveTask solve;
  FlashTask flash;
  RoundsTask rounds;
  StageTask now;
};

extern "C" __global__ void __launch_bounds__(256) advance_transport(const __grid_constant__ AdvanceTask task) {
  Problem problem(task.solve, task.rounds, nullptr);
  const Exchange exchange{problem, task.flash};
  const i64 round = task.rounds.first_round;
  const double epsilon = task.rounds.epsilon, next_epsilon = task.rounds.next_epsilon;
  if (task.now.stage < 0) {
    METHOD::begin(problem);
    exchange.prepare_round(exchange.coarse_will_do(0, 1, epsilon) ? COARSE : 0, epsilon);
    return;
  }
  const int mode = task.flash.modes[problem.number()];
  if (mode == DONE) return;
  problem.resume();
  if (task.now.stage == ROWS) {
    METHOD::update_rows(problem, round, exchange.totals(ROWS));
    exchange.publish(ROWS, epsilon);
    return;
  }
  exchange.end_round(exchange, mode, round, epsilon, next_epsilon);
}
