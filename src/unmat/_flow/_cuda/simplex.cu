// The network simplex method. A team of blocks takes a problem, and a pivot costs it two barriers.
//
// No thread follows a pointer. The nodes are numbered in preorder, so that a subtree is a span of numbers, and
// each node can tell for itself whether it is on the pivot's cycle, or in the subtree that moves.
// Each thread holds one candidate edge, the best of its share of a window, and keeps its gain up to date.
#include "_flow/_cuda/forest.cuh"

constexpr int NEAR_STEPS = 128;  // of each side of a cycle, which a lone block keeps in shared memory
constexpr int GROWTH = 8, MOST_POLISHES = 3;
constexpr u32 STALE = 3 << 20;  // In a gain's high word, an eighth: candidates that are so poor are chosen again.
constexpr u64 UNLIMITED = ~0ULL;

// A node on a cycle, as it was before the pivot
struct alignas(8) Step {
  int node, edge;
  Span span;
  i64 flow;
};

// Flow goes along the entering edge from its NEAR end to its FAR one, up the tree, and down again.
enum End { NEAR, FAR };

struct Cycle {
  int edge, nodes[2], firsts[2], depths[2], lengths[2];
  bool was_full, is_unit, in_excess[2];
  double gain;
};

// What is the same for every node of a pivot
struct Exchange {
  i64 amount;
  End side;    // which has the leaving edge
  int height;  // of that edge's node above the side's end; or -1, if the entering edge blocks
};

struct Simplex {
  const SimplexArgs& args;
  Team team;
  Arena arena;
  Step* const near_steps;
  Forest forest;
  Step* const steps;
  i64 pivots = 0;
  int next_edge = 0;
  int candidate = 0, candidate_row = 0, candidate_column = 0;
  double gain = 0;  // of the candidate, or of its reverse if it is full
  bool is_full = false;

  static DEVICE Arena arena_of(const SimplexArgs& args) {
    const i64 problem = blockIdx.x / u32(args.team_blocks);
    return {shared_memory() + GROUP_BYTES, args.shared_bytes, args.workspace + problem * args.workspace_bytes};
  }

  DEVICE explicit Simplex(const SimplexArgs& args)
      : args(args), team(args.team_blocks, args.mailboxes), arena(arena_of(args)),
        near_steps(arena.take<Step>(2 * near_count())), forest(args, arena),
        steps(reinterpret_cast<Step*>(arena.global)) {}

  DEVICE int near_count() const { return min(NEAR_STEPS, int(args.n + args.m)); }

  DEVICE Step& step(End side, int height) const {
    if (height < NEAR_STEPS) return near_steps[side * near_count() + height];
    return steps[side == NEAR ? height : forest.count - 1 - height];
  }

  // Looks at the next window of edges, and returns their count.
  DEVICE int choose_candidate() {
    const int start = next_edge, stop = min(args.edge_count, start + args.window);
    gain = 0, next_edge = stop == args.edge_count ? 0 : stop;
    forest.for_each_edge(team, start, stop - 1, [&](int edge, int row, int column, double cost, bool full) {
      const double level = forest.potentials[row], price = forest.potentials[column];
      const double found = full ? cost + price - level : level - (cost + price);
      if (found > gain && found > forest.negligible(level, price))
        gain = found, candidate = edge, candidate_row = row, candidate_column = column, is_full = full;
    });
    return stop - start;
  }

  // The high word of the greatest gain, above its edge's number plus 1; or 0.
  DEVICE u64 best_candidate() {
    return ~team.reduce<Least>(~(gain > 0 ? u64(__double2hiint(gain)) << 32 | u32(candidate + 1) : 0));
  }

  // Returns false if the edge's gain turns out to be negligible.
  DEVICE bool open(Cycle& cycle, int edge) const {
    int row, column;
    const double cost = forest.costs[edge];
    forest.ends(edge, row, column);
    cycle.edge = edge, cycle.is_unit = row < args.unit_rows, cycle.was_full = cycle.is_unit && forest.full[edge];
    cycle.nodes[NEAR] = cycle.was_full ? column : row, cycle.nodes[FAR] = cycle.was_full ? row : column;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int node = cycle.nodes[side];
      cycle.firsts[side] = forest.spans[node].first, cycle.depths[side] = forest.marks[node] >> 1;
      cycle.in_excess[side] = forest.marks[node] & 1;
    }
    const double level = forest.potentials[row], price = forest.potentials[column];
    cycle.gain = cycle.was_full ? cost + price - level : level - (cost + price);
    return cycle.gain > forest.negligible(level, price);
  }

  DEVICE void list_steps(Cycle& cycle) {
    int near = 0, far = 0;
#pragma unroll 4
    for (int node : team.share(forest.count)) {
      const Span span = forest.spans[node];
      const bool has_near = span.holds(cycle.firsts[NEAR]);
      if (has_near == span.holds(cycle.firsts[FAR])) continue;
      const int height = (has_near ? cycle.depths[NEAR] : cycle.depths[FAR]) - (forest.marks[node] >> 1);
      step(has_near ? NEAR : FAR, height) = {node, forest.edges[node], span, forest.flows[node]};
      near += has_near, far += !has_near;
    }
    const Team::Counts counts = team.count_both(near, far);
    cycle.lengths[NEAR] = counts.first, cycle.lengths[FAR] = counts.second;
  }

  // How much more the edge at this place can take. Places start where the cycle's two sides meet.
  DEVICE u64 room_at(const Cycle& cycle, int place) const {
    if (place == cycle.lengths[NEAR]) return cycle.is_unit ? 1 : UNLIMITED;
    const End side = place < cycle.lengths[NEAR] ? NEAR : FAR;
    const int height = abs(place - cycle.lengths[NEAR]) - 1;
    const Step& at = step(side, height);
    if (side == NEAR ? at.flow > 0 : at.flow <= 0) return side == NEAR ? at.flow : -at.flow;
    const bool is_root = height == (side == NEAR ? cycle.depths[NEAR] : cycle.depths[FAR]);
    if (!args.unit_rows || is_root || !forest.is_unit(at.edge)) return UNLIMITED;
    return side == NEAR ? 1 + at.flow : 1 - at.flow;
  }

  // The first of the edges that block the flow leaves.
  template <class Threads>
  DEVICE Exchange find_blocker(const Cycle& cycle, Threads& threads) const {
    u64 least = UNLIMITED;
    u32 first = ~0u;
    for (int place : threads.share(cycle.lengths[NEAR] + cycle.lengths[FAR] + 1))
      if (const u64 room = room_at(cycle, place); room < least) least = room, first = place;
    const u64 amount = threads.template reduce<Least>(least);
    const int offset = threads.least_word(least == amount ? first : ~0u) - cycle.lengths[NEAR];
    return {i64(amount), offset < 0 ? NEAR : FAR, abs(offset) - 1};
  }

  // The subtree turns over: the stem from its new top up to its old one now leads downwards.
  DEVICE void turn_over(const Cycle& cycle, const Exchange& exchange, int node, Span span, int start, int size) {
    const End side = exchange.side;
    const bool is_near = side == NEAR;
    int low = 0;
    for (int high = exchange.height; low < high;) {
      const int middle = (low + high) / 2;
      if (step(side, middle).span.holds(span.first)) high = middle;
      else low = middle + 1;
    }
    const int offset = span.first - step(side, low).span.first;
    // Every member is named: NVRTC leaves the rest of a partial initialiser undefined here.
    Step below{is_near ? cycle.nodes[FAR] : cycle.nodes[NEAR], cycle.edge, {0, 0}, 0};
    if (low) below = step(side, low - 1);
    const int first = start + offset + (span.first < below.span.first ? below.span.size : 0);
    forest.spans[node] = {first, offset ? span.size : size - below.span.size};
    const int drop = (cycle.depths[FAR] - cycle.depths[NEAR]) * (is_near ? 1 : -1) + 1 + 2 * low;
    const bool in_excess = is_near ? cycle.in_excess[FAR] : cycle.in_excess[NEAR];
    forest.marks[node] = 2 * (forest.marks[node] / 2 + drop) + in_excess;
    forest.potentials[node] += is_near ? -cycle.gain : cycle.gain;
    if (offset) return;
    const i64 pushed = is_near ? -exchange.amount : exchange.amount;
    const i64 entering = cycle.was_full ? (is_near ? -1 : 1) - pushed : -pushed;
    forest.parents[node] = below.node, forest.edges[node] = below.edge;
    forest.flows[node] = low ? -(below.flow + pushed) : entering;
  }

  DEVICE void pivot(Cycle& cycle) {
    const int row_first = forest.spans[candidate_row].first, column_first = forest.spans[candidate_column].first;
    list_steps(cycle);
    Warp warp;
    const bool is_short = cycle.lengths[NEAR] + cycle.lengths[FAR] < 128;
    const Exchange exchange = is_short ? find_blocker(cycle, warp) : find_blocker(cycle, team.block);
    const bool is_near = exchange.side == NEAR;
    const Step leaving = exchange.height < 0 ? Step{0, 0, {0, 0}, 0} : step(exchange.side, exchange.height);
    // The subtree goes just after its new parent, and the nodes between its two places make room.
    const Span moved = leaving.span;
    const int anchor = is_near ? cycle.firsts[FAR] : cycle.firsts[NEAR], stop = moved.first + moved.size;
    const bool goes_back = anchor < moved.first;
    const Span between = goes_back ? Span{anchor + 1, moved.first - anchor - 1} : Span{stop, anchor + 1 - stop};
    const int start = goes_back ? anchor + 1 : anchor + 1 - moved.size, slide = goes_back ? moved.size : -moved.size;
#pragma unroll 1
    for (int node : team.share(forest.count)) {
      Span span = forest.spans[node];
      if (moved.holds(span.first)) {
        turn_over(cycle, exchange, node, span, start, moved.size);
        continue;
      }
      const bool has_near = span.holds(cycle.firsts[NEAR]), slides = between.holds(span.first);
      if (has_near != span.holds(cycle.firsts[FAR])) {
        forest.flows[node] += has_near ? -exchange.amount : exchange.amount;
        span.size += has_near == is_near ? -moved.size : moved.size;
      } else if (!slides) {
        continue;
      }
      forest.spans[node] = {span.first + (slides ? slide : 0), span.size};
    }
    if (args.unit_rows && team.rank() == 0) {
      forest.full[cycle.edge] = exchange.height < 0 && !cycle.was_full;
      if (exchange.height >= 0 && exchange.height != (is_near ? cycle.depths[NEAR] : cycle.depths[FAR]))
        forest.full[leaving.edge] = leaving.flow + (is_near ? -exchange.amount : exchange.amount) != 0;
    }
    const int moves = moved.holds(row_first) - moved.holds(column_first);
    gain = candidate == cycle.edge ? 0 : gain + moves * (is_near == is_full ? cycle.gain : -cycle.gain);
    ++pivots;
  }

  // Pivots until no edge gains, which it returns, or until the budget is spent.
  DEVICE bool improve() {
    for (i64 seen = 0; seen < args.edge_count;) {
      seen += choose_candidate();
      u64 best = best_candidate();
      const u32 top = best >> 32;
      for (Cycle cycle; best && u32(best >> 32) + STALE > top && open(cycle, u32(best) - 1); best = best_candidate()) {
        if (pivots == args.budget) return false;
        pivot(cycle);
        seen = 0;
      }
    }
    return true;
  }
};

extern "C" __global__ void __launch_bounds__(1024, 1) network_simplex(const __grid_constant__ SimplexArgs args) {
  Simplex simplex(args);
  Forest& forest = simplex.forest;
  Team& team = simplex.team;
  forest.plant(team, reinterpret_cast<int*>(simplex.steps));
  bool is_optimal = false;
  for (int polish = 0; polish < MOST_POLISHES; ++polish) {
    const i64 before = simplex.pivots;
    forest.descend(team);
    double reach = args.reaches[forest.problem];
    for (bool is_first = true;; is_first = false) {
      const double rise = forest.raise_excess(team, reach);
      if ((rise == 0 && !is_first) || !(is_optimal = simplex.improve())) break;
      reach = GROWTH * rise;
    }
    if (!is_optimal || simplex.pivots == before) break;
  }
  forest.store(team);
  if (team.rank() == 0) args.optimal[forest.problem] = is_optimal;
}
