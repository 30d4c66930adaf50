// Over-relaxed Sinkhorn on a sparse graph: `Scaled` of smoothing.py. One team takes all the rounds.
#include "_core/_cuda/groups.cuh"

struct BalanceArgs {
  const i64* starts;
  const int* others;
  const double* kernel;
  const double* weights;
  double* scalings;
  i64 n;
  i64 m;
  i64 unit_rows;
  i64 row_lanes;  // that share a node: a power of two up to 32, or 0 for a whole block
  i64 column_lanes;
  i64 rounds;
  double tolerance;
  double most_scaling;
  double overshoot_delay;
  double* error;
  i64 team_blocks;
  u64* mailboxes;
};

DEVICE double flow_through(const BalanceArgs& args, int node, int first, int step) {
  const double own = args.scalings[node];
  const i64 stop = args.starts[node + 1];
  double total = 0;
#pragma unroll 4
  for (i64 arc = args.starts[node] + first; arc < stop; arc += step) {
    const int other = args.others[arc];
    const double flow = own * args.kernel[arc] * args.scalings[other];
    total += min(node, other) < args.unit_rows ? lesser(flow, 1) : flow;
  }
  return total;
}

// Returns the node's error. An overshoot of at most log(1 + step) cannot lower the dual.
DEVICE double rescale(const BalanceArgs& args, int node, double total, float overshoot) {
  const double weight = args.weights[node];
  float step = logf(lesser(greater(weight / total, 1e-30), 1e30));
  step += overshoot * (step > 0 ? log1pf(step) : step);
  const double half = expf(step / 2);
  args.scalings[node] = lesser(greater(args.scalings[node] * half * half, 1 / args.most_scaling), args.most_scaling);
  return fabs(total - weight);
}

// Returns this thread's part of the error.
DEVICE double balance_side(const BalanceArgs& args, Team& team, int first, int count, int lanes, float overshoot) {
  double error = 0;
  if (lanes == 0) {
    for (int node = first + team.member; node < first + count; node += team.blocks) {
      const double total = team.block.sum(flow_through(args, node, threadIdx.x, blockDim.x));
      if (threadIdx.x == 0) error += rescale(args, node, total, overshoot);
    }
    return error;
  }
  const int per_warp = 32 / lanes, own = lane() % lanes;
  for (int bundle = team.warp() * per_warp; bundle < count; bundle += team.warps() * per_warp) {
    const int line = bundle + lane() / lanes;
    double total = line < count ? flow_through(args, first + line, own, lanes) : 0;
    for (int distance = lanes / 2; distance > 0; distance /= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
    if (line < count && own == 0) error += rescale(args, first + line, total, overshoot);
  }
  return error;
}

extern "C" __global__ void __launch_bounds__(1024, 1) balance_graph(const __grid_constant__ BalanceArgs args) {
  Team team(args.team_blocks, args.mailboxes);
  double error = INF;
  for (int round = 0; round < args.rounds && error > args.tolerance; ++round) {
    const float from_an_end = min(round, int(args.rounds) - round);
    const float overshoot = from_an_end / (from_an_end + float(args.overshoot_delay));
    error = balance_side(args, team, 0, args.n, args.row_lanes, overshoot);
    team.sync();
    error = team.sum(error + balance_side(args, team, args.n, args.m, args.column_lanes, overshoot));
  }
  if (team.rank() == 0) *args.error = error;
}
