// One problem's `Network` and `Forest` of network.py, with the numbering that pivots need.
// A node belongs to one thread of the team, which alone changes it.
#include "_core/_cuda/arena.cuh"
#include "_core/_cuda/groups.cuh"

constexpr int DUST_BITS = 38;

struct SimplexArgs {
  const double* costs;
  const int* rows;  // null for all pairs
  const int* columns;
  const i64* demands;
  int* parents;
  int* edges;
  i64* flows;
  double* potentials;
  u8* full;
  const double* reaches;
  u8* optimal;
  i64 n;
  i64 m;
  i64 edge_count;
  i64 unit_rows;
  double least_gain;
  i64 budget;
  i64 window;  // the edges that candidates are chosen from at a time
  char* workspace;
  i64 workspace_bytes;  // for each problem
  i64 shared_bytes;     // 0 for a team of several blocks
  i64 team_blocks;
  u64* mailboxes;
};

// A subtree's numbers in preorder
struct alignas(8) Span {
  int first, size;
  DEVICE bool holds(int number) const { return u32(number - first) < u32(size); }
};

struct Forest {
  const SimplexArgs& args;
  const int count;
  const i64 problem;
  const double* const costs;
  u8* const full;
  int* const parents;
  Span* const spans;
  double* const potentials;
  int* const marks;  // twice the depth, plus 1 in a tree with an excess
  int* const edges;
  i64* const flows;

  DEVICE Forest(const SimplexArgs& args, Arena& arena)
      : args(args), count(args.n + args.m), problem(blockIdx.x / u32(args.team_blocks)),
        costs(args.costs + problem * args.edge_count), full(args.full + problem * args.edge_count),
        parents(args.parents + problem * count), spans(arena.take<Span>(count)), potentials(arena.take<double>(count)),
        marks(arena.take<int>(count)), edges(arena.take<int>(count)), flows(arena.take<i64>(count)) {}

  DEVICE double negligible(double level, double price) const {
    return args.least_gain + 0x1p-44 * (fabs(level) + fabs(price));
  }

  DEVICE void ends(int edge, int& row, int& column) const {
    row = args.rows ? args.rows[edge] : u32(edge) / u32(args.m);
    column = int(args.n) + (args.rows ? args.columns[edge] : edge - row * int(args.m));
  }

  DEVICE bool is_unit(int edge) const {
    return args.rows ? args.rows[edge] < args.unit_rows : edge < args.unit_rows * args.m;
  }

  template <class Visit>
  DEVICE void for_each_edge(Team& team, int start, int last, Visit visit) const {
    constexpr int IN_FLIGHT = 4;
#pragma unroll 1
    for (int first = start + team.rank(); first <= last; first += IN_FLIGHT * team.size()) {
      int edge[IN_FLIGHT], row[IN_FLIGHT], column[IN_FLIGHT];
      double cost[IN_FLIGHT];
      bool is_full[IN_FLIGHT];
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k) {
        edge[k] = first + k * team.size() <= last ? first + k * team.size() : first;
        cost[k] = costs[edge[k]], is_full[k] = args.unit_rows && full[edge[k]];
        ends(edge[k], row[k], column[k]);
      }
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k) visit(edge[k], row[k], column[k], cost[k], is_full[k]);
    }
  }

  // Calls `visit` on the nodes at one depth, and returns whether there are any.
  template <class Visit>
  DEVICE bool at_depth(Team& team, int depth, Visit visit) {
    bool found = false;
#pragma unroll 1
    for (int node : team.share(count))
      if (marks[node] >> 1 == depth) visit(node), found = true;
    return team.any(found);
  }

  // Reads the forest, and numbers it. The order of siblings depends on timing, and no result depends on it.
  DEVICE void plant(Team& team, int* cursors) {
    for (int node : team.share(count)) {
      const i64 at = problem * count + node;
      potentials[node] = args.potentials[at], edges[node] = args.edges[at], flows[node] = args.flows[at];
      marks[node] = parents[node] < 0 ? flows[node] > 0 : -1;
      spans[node] = {0, 1};
    }
    if (team.rank() == 0) cursors[count] = 0;
    team.sync();
    int deepest = 0;
    for (;; ++deepest) {  // Until its node is numbered, `first` holds its next mark.
      bool grows = false;
#pragma unroll 1
      for (int node : team.share(count))
        if (marks[node] < 0 && marks[parents[node]] >> 1 == deepest)
          spans[node].first = marks[parents[node]] + 2, grows = true;
      if (!team.any(grows)) break;
      for (int node : team.share(count))
        if (spans[node].first) marks[node] = spans[node].first;
      team.sync();
    }
    for (int depth = deepest; depth > 0; --depth)
      at_depth(team, depth, [&](int node) { atomicAdd(&spans[parents[node]].size, spans[node].size); });
    for (int depth = 0; depth <= deepest; ++depth)
      at_depth(team, depth, [&](int node) {
        cursors[node] = 1 + (spans[node].first = atomicAdd(&cursors[depth ? parents[node] : count], spans[node].size));
      });
  }

  // Works out the potentials from the roots, which clears their rounding.
  DEVICE void descend(Team& team) {
    const auto from_parent = [&](int node) {
      const double cost = costs[edges[node]];
      potentials[node] = potentials[parents[node]] + (node < args.n ? cost : -cost);
    };
    for (int depth = 1; at_depth(team, depth, from_parent);) ++depth;
  }

  // Raises the trees with an excess until flow can leave them. Returns by how much, or 0 if it never can.
  DEVICE double raise_excess(Team& team, double reach) {
    bool is_short = false;
    for (int node : team.share(count))
      if (node >= args.n && marks[node] == 0)
        is_short |= -flows[node] > args.demands[problem * args.m + node - args.n] >> DUST_BITS;
    if (!team.any(is_short)) return 0;
    double least = INF;
    for_each_edge(team, 0, args.edge_count - 1, [&](int, int row, int column, double cost, bool is_full) {
      if ((marks[row] & 1) == is_full || (marks[column] & 1) != is_full) return;
      const double slack = cost + potentials[column] - potentials[row];
      least = lesser(least, (is_full ? -slack : slack) + negligible(potentials[row], potentials[column]));
    });
    if ((least = team.least(least)) == INF) return 0;
    reach = greater(greater(reach, 4 * least), 0x1p-1022);
    for (int node : team.share(count))
      if (marks[node] & 1) potentials[node] += reach;
    team.sync();
    return reach;
  }

  DEVICE void store(Team& team) const {
    for (int node : team.share(count)) {
      const i64 at = problem * count + node;
      args.potentials[at] = potentials[node], args.edges[at] = edges[node], args.flows[at] = flows[node];
    }
  }
};
