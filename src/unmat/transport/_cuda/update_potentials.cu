// The vector work between two Tensor Core passes (reduce_lines.py): merges the last pass's partial totals,
// updates that side, and writes what the next pass reads.
#include "transport/_cuda/exchange.cuh"

constexpr int THREADS = 256;

struct UpdateArgs {
  SolveArgs solve;
  ExchangeArgs exchange;
  RoundsArgs rounds;
  i64 side;  // or -1 to begin
};

extern "C" __global__ void __launch_bounds__(THREADS) update_potentials(const __grid_constant__ UpdateArgs args) {
  Problem problem(args.solve, args.rounds, nullptr);
  const Exchange exchange{problem, args.exchange};
  const i64 round = args.rounds.first_round;
  if (args.side < 0) {
    METHOD::begin(problem);
    exchange.prepare_round(exchange.coarse_will_do(0, 1, problem.epsilon) ? COARSE : 0, problem.epsilon);
    return;
  }
  const int mode = args.exchange.modes[problem.number()];
  if (mode == DONE) return;
  problem.resume();
  if (args.side == ROWS) {
    METHOD::update_rows(problem, round, exchange.totals(ROWS));
    exchange.publish(ROWS, problem.epsilon);
    return;
  }
  exchange.end_round(exchange, mode, round);
}
