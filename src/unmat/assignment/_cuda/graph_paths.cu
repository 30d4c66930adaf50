// Matches the last rows of a sparse graph. Each phase grows shortest-path trees from all vacant columns,
// by Bellman-Ford sweeps with a thread to an edge; raises the prices by those distances; and moves one
// unmatched row in each tree. The edges come sorted by column, so a warp skips or reads them together.
//
// A label is the bits of a distance, and each edge also adds 1 to those bits. Labels then strictly grow
// along a path, so they have one fixed point whatever the threads' timing, and its tight edges form no cycle.
#include "assignment/_cuda/graph.cuh"

constexpr u64 NONE = ~0ULL;
constexpr int IN_FLIGHT = 4;  // edges a thread

struct PathArgs {
  Graph graph;
  double* levels;  // each row's least offer; then, of a matched row, what it pays
};

// Node j is column j with the row that has it; node n + i is row i, while it is unmatched.
struct Forest {
  const Graph& graph;
  double* const level;
  const int n, edge_count;
  u64* label;     // per node
  u64* parent;    // its low word is the edge towards the root
  int* lowered;   // the last sweep in which the label fell
  int* root;      // per row
  int* mover;     // per column: the row that moves towards it
  double* slack;  // per edge
  int* node;      // its row's

  DEVICE Forest(const PathArgs& args)
      : graph(args.graph), level(args.levels), n(graph.size), edge_count(graph.edge_count) {
    Arena arena{nullptr, 0, graph.workspace};
    label = arena.take<u64>(2 * n);
    parent = arena.take<u64>(2 * n);
    lowered = arena.take<int>(2 * n);
    root = arena.take<int>(n);
    mover = arena.take<int>(n);
    slack = arena.take<double>(edge_count);
    node = arena.take<int>(edge_count);
  }

  // A label may not have arrived yet, though the word that it fell has.
  static DEVICE u64 extended(u64 label, double slack) {
    return label == NONE ? NONE : __double_as_longlong(__longlong_as_double(label) + slack) + 1;
  }

  // Returns whether any row is unmatched.
  DEVICE bool open(Team& team) {
    bool waiting = false;
    for (int k : team.share(n)) {
      label[k] = graph.owners[k] < 0 ? 0 : NONE;
      lowered[k] = graph.owners[k] < 0 ? 0 : -1;
      label[n + k] = parent[k] = parent[n + k] = NONE;
      mover[k] = n;
      if (graph.columns[k] >= 0) level[k] = outlay_of(graph, k);
      waiting |= graph.columns[k] < 0;
    }
    if (!team.any(waiting)) return false;
    for (int edge : team.share(edge_count)) {  // Only this thread reads them.
      const int i = graph.rows[edge], own = graph.columns[i];
      slack[edge] = greater(0, offer_of(graph, edge) - level[i]);
      node[edge] = own < 0 ? n + i : own;
    }
    return true;
  }

  // Returns whether any label fell. Those past `horizon` are of no use.
  DEVICE bool sweep(Team& team, int number, u64 horizon) {
    bool fell = false;
    for (int first = team.rank(); first < edge_count; first += IN_FLIGHT * team.size()) {
      int from[IN_FLIGHT], to[IN_FLIGHT];
      u64 offered[IN_FLIGHT];
      bool lowers[IN_FLIGHT];
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k) from[k] = graph.targets[min(first + k * team.size(), edge_count - 1)];
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k)
        lowers[k] = (lowered[from[k]] >= number - 1) & (first + k * team.size() < edge_count);
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k) {
        const u64 known = lowers[k] ? label[from[k]] : NONE;
        to[k] = lowers[k] ? node[first + k * team.size()] : -1;
        offered[k] = extended(known, lowers[k] ? slack[first + k * team.size()] : 0);
      }
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k) lowers[k] = to[k] >= 0 && offered[k] <= horizon && offered[k] < label[to[k]];
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k) {
        if (!lowers[k]) continue;
        atomicMin(&label[to[k]], offered[k]);
        lowered[to[k]] = number;
        fell = true;
      }
    }
    return team.any(fell);
  }

  // The greatest label of an unmatched row, or 0. One that has none yet counts as `unreached`.
  DEVICE u64 farthest(Team& team, u64 unreached) {
    u64 most = 0;
    for (int i : team.share(n))
      if (graph.columns[i] < 0) most = max(most, label[n + i] == NONE ? unreached : label[n + i]);
    return ~team.reduce<Least>(~most);
  }

  // Among tight edges a hash chooses, which sends equal rows to different roots.
  DEVICE void choose_parents(Team& team, u64 rise) {
    for (int edge : team.share(edge_count)) {
      const u64 offered = extended(label[graph.targets[edge]], slack[edge]);
      if (offered <= rise && offered == label[node[edge]])
        atomicMin(&parent[node[edge]], u64(u32(edge) * 0x9e3779b1u >> 1) << 32 | u32(edge));
    }
    team.sync();
  }

  DEVICE void move_rows(Team& team, u64 rise) {
    for (int i : team.share(n)) {
      int at = n + i;
      for (u64 link; (link = parent[at]) != NONE;) at = graph.targets[u32(link)];
      if ((root[i] = at) < n) atomicMin(&mover[at], i);
    }
    team.sync();
    for (int k : team.share(n)) {
      graph.prices[k] += __longlong_as_double(min(label[k], rise));
      level[k] += __longlong_as_double(min(label[n + k], rise));
      if (root[k] >= n || mover[root[k]] != k) continue;
      for (int i = k, at = n + k; i >= 0;) {
        const int edge = u32(parent[at]);
        at = graph.targets[edge];
        i = take_edge(graph, i, edge);
      }
    }
    team.sync();
  }
};

extern "C" __global__ void __launch_bounds__(1024, 1) augment_on_graph(const __grid_constant__ PathArgs args) {
  Team team(args.graph.team_blocks, args.graph.mailboxes);
  Forest forest(args);
  while (forest.open(team)) {
    u64 horizon = NONE;
    for (int number = 1; forest.sweep(team, number, horizon); ++number)
      if (number % 8 == 0) horizon = forest.farthest(team, NONE);
    const u64 rise = forest.farthest(team, 0);
    if (rise == 0) return;
    forest.choose_parents(team, rise);
    forest.move_rows(team, rise);
  }
}
