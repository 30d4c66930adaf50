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
  i64 row_lanes;  // that share a node: a power of two up to 32
  i64 column_lanes;
  i64 most_arcs_per_lane;  // A node with more is heavy, and gets a whole block.
  const i64* heavy;        // those nodes, in order
  i64 heavy_rows;
  i64 heavy_count;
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
DEVICE double balance_light(const BalanceArgs& args, Team& team, int first, int count, int lanes, float overshoot) {
  const int per_warp = 32 / lanes, own = lane() % lanes;
  double error = 0;
  for (int bundle = team.warp() * per_warp; bundle < count; bundle += team.warps() * per_warp) {
    const int line = bundle + lane() / lanes, node = first + line;
    const bool is_light = line < count && args.starts[node + 1] - args.starts[node] <= lanes * args.most_arcs_per_lane;
    double total = is_light ? flow_through(args, node, own, lanes) : 0;
    for (int distance = lanes / 2; distance > 0; distance /= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
    if (is_light && own == 0) error += rescale(args, node, total, overshoot);
  }
  return error;
}

DEVICE double balance_heavy(const BalanceArgs& args, Team& team, int first, int stop, float overshoot) {
  double error = 0;
  for (int at = first + team.member; at < stop; at += team.blocks) {
    const double total = team.block.sum(flow_through(args, args.heavy[at], threadIdx.x, blockDim.x));
    if (threadIdx.x == 0) error += rescale(args, args.heavy[at], total, overshoot);
  }
  return error;
}

extern "C" __global__ void __launch_bounds__(1024, 1) balance_graph(const __grid_constant__ BalanceArgs args) {
  Team team(args.team_blocks, args.mailboxes);
  double error = INF;
  for (int round = 0; round < args.rounds && error > args.tolerance; ++round) {
    const float from_an_end = min(round, int(args.rounds) - round);
    const float overshoot = from_an_end / (from_an_end + float(args.overshoot_delay));
    error = balance_heavy(args, team, 0, args.heavy_rows, overshoot);
    error += balance_light(args, team, 0, args.n, args.row_lanes, overshoot);
    team.sync();
    error += balance_heavy(args, team, args.heavy_rows, args.heavy_count, overshoot);
    error = team.sum(error + balance_light(args, team, args.n, args.m, args.column_lanes, overshoot));
  }
  if (team.rank() == 0) *args.error = error;
}
