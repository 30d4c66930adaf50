// Shortest augmenting paths, for problems with few rows. One block per problem; thread t owns
// columns t, t + threads, ... and keeps their prices in registers.
// Invariant: cost + price - level >= 0 everywhere, and 0 on matched pairs; a column that is
// unmatched has price 0.
#include "assignment/kernels/problem.cuh"

constexpr int COLUMNS_PER_THREAD = 4;
constexpr int NOBODY = 0x7fffffff;  // larger than any row, so that atomicMin can claim a column

struct PathSolver {
  Block& block;
  const Problem& problem;
  const int n, m;
  double* level;  // per row: its dual
  int* column;    // per row: its column, or -1
  int* owner;     // per column: its row, or NOBODY
  int* via;       // per column: the row from which the search reached it
  const Element* costs = nullptr;  // a copy with contiguous rows, `pitch` apart
  int pitch = 0;
  double price[COLUMNS_PER_THREAD] = {};

  DEVICE int own_column(int slot) const { return block.rank() + slot * block.size(); }

  // Copies columns first..first+width-1 into `tile`, reading along whichever side is contiguous.
  DEVICE void load_tile(Element* tile, int tile_pitch, int first, int width) {
    constexpr int IN_FLIGHT = 8;
    const bool down = problem.rows.stride < problem.cols.stride;
    const int length = down ? n : width, lines = down ? width : n;
    const int line_step = block.size() / length, along_step = block.size() % length;
    int line = block.rank() / length, along = block.rank() % length;
    while (line < lines) {
      Element loaded[IN_FLIGHT];
      int place[IN_FLIGHT];
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k) {
        const int i = down ? along : line, j = down ? line : along;
        place[k] = line < lines ? i * tile_pitch + j : -1;
        if (line < lines) loaded[k] = problem.stored(problem.row(i), first + j);
        line += line_step;
        along += along_step;
        if (along >= length) along -= length, ++line;
      }
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k)
        if (place[k] >= 0) tile[place[k]] = loaded[k];
    }
  }

  // Folds a tile into each row's least cost and its column, and passes it on to `spill` if given.
  // Ties go to the first column from the diagonal on, so a constant matrix gives the identity.
  DEVICE void scan_tile(const Element* tile, int tile_pitch, int first, int width, Element* spill) {
    for (int i = block.warp(); i < n; i += block.warps()) {
      double least = INF;
      u32 offset = ~0u;
      if (first > 0 && lane() == 0) least = level[i], offset = column[i] - i;
#pragma unroll 4
      for (int k = lane(); k < width; k += 32) {
        const Element x = tile[i * tile_pitch + k];
        if (spill) spill[i * m + first + k] = x;
        const double cost = problem.checked_cost(x);
        const u32 from_diagonal = first + k - i;
        if (cost < least || (cost == least && from_diagonal < offset)) least = cost, offset = from_diagonal;
      }
      const Block::Tagged best = Block::warp_least({to_ordered(least + 0.0), offset});
      if (lane() == 0) level[i] = from_ordered(best.key), column[i] = best.tag + i;
    }
  }

  // Keeps the whole problem in `tile` if it fits, and else turns it through `tile` into `spill`.
  DEVICE void load(Element* tile, int capacity, Element* spill) {
    // An odd pitch keeps writes down a column of the tile in different banks.
    const bool fits = n * (m | 1) <= capacity;
    const int width = fits ? m : (capacity / n - 1) / 32 * 32;
    for (int first = 0; first < m; first += width) {
      load_tile(tile, width | 1, first, min(width, m - first));
      block.sync();
      scan_tile(tile, width | 1, first, min(width, m - first), fits ? nullptr : spill);
      block.sync();
    }
    costs = fits ? tile : spill;
    pitch = fits ? m | 1 : m;
  }

  // Gives each column to the first row that likes it best.
  DEVICE Status match_greedily() {
    u32 invalid = 0, forbidden = 0;
    for (int i : block.share(n)) {
      invalid += level[i] == -INF;
      forbidden += level[i] == INF;
      atomicMin(&owner[column[i]], i);
    }
    const u64 faults = block.reduce<Tally>(u64(invalid) << 32 | forbidden);
    if (faults) return faults >> 32 ? INVALID : INFEASIBLE;
    for (int i : block.share(n))
      if (owner[column[i]] != i) column[i] = -1;
    block.sync();
    return OPTIMAL;
  }

  // Dijkstra's search from an unmatched row to the nearest unmatched column, then the dual update
  // and the swap along the path. Returns false if there is no such column.
  DEVICE bool augment(int start) {
    double distance[COLUMNS_PER_THREAD];
    int from[COLUMNS_PER_THREAD];
    u32 open = 0, owned = 0;
#pragma unroll
    for (int slot = 0; slot < COLUMNS_PER_THREAD; ++slot) {
      distance[slot] = INF;
      from[slot] = start;
      if (own_column(slot) < m) open |= 1 << slot, owned |= (owner[own_column(slot)] != NOBODY) << slot;
    }
    const u32 existing = open;
    int i = start, j;
    double reached = 0;
    while (true) {
      Element loaded[COLUMNS_PER_THREAD];
#pragma unroll
      for (int slot = 0; slot < COLUMNS_PER_THREAD; ++slot)
        if (open >> slot & 1) loaded[slot] = costs[i * pitch + own_column(slot)];
      const double row_level = level[i];
      // Distances are never negative, which frees the sign bit: shifted out, it makes room for a
      // low bit that sends ties to an unmatched column and so ends the search.
      Block::Tagged nearest{~0ULL, 0};
#pragma unroll
      for (int slot = 0; slot < COLUMNS_PER_THREAD; ++slot) {
        if (!(open >> slot & 1)) continue;
        const double slack = problem.cost(loaded[slot]) + price[slot] - row_level;
        const double through = slack > 0 ? reached + slack : reached;
        if (through < distance[slot]) distance[slot] = through, from[slot] = i;
        const u64 key = u64(__double_as_longlong(distance[slot])) << 1 | (owned >> slot & 1);
        if (key < nearest.key) nearest = {key, u32(own_column(slot))};
      }
      nearest = block.least_tagged(nearest);
      reached = __longlong_as_double(nearest.key >> 1);
      if (!(reached < INF)) return false;
      j = nearest.tag;
#pragma unroll
      for (int slot = 0; slot < COLUMNS_PER_THREAD; ++slot)
        if (own_column(slot) == j) open &= ~(1 << slot);
      if (!(nearest.key & 1)) break;
      i = owner[j];
    }
#pragma unroll
    for (int slot = 0; slot < COLUMNS_PER_THREAD; ++slot) {
      if (!((existing & ~open) >> slot & 1)) continue;
      via[own_column(slot)] = from[slot];
      price[slot] += reached - distance[slot];
      if (owned >> slot & 1) level[owner[own_column(slot)]] += reached - distance[slot];
    }
    block.sync();
    if (block.rank() == 0) {
      level[start] += reached;
      while (j >= 0) {
        i = via[j];
        owner[j] = i;
        const int left = column[i];
        column[i] = j;
        j = left;
      }
    }
    block.sync();
    return true;
  }

  DEVICE Status match_the_rest() {
    for (int first = 0; first < n; first += 32) {
      // Later swaps change a matched row's column, but never whether it has one.
      u32 unmatched = __ballot_sync(ALL_LANES, first + lane() < n && column[first + lane()] < 0);
      for (; unmatched; unmatched &= unmatched - 1)
        if (!augment(first + __ffs(unmatched) - 1)) return INFEASIBLE;
    }
    return OPTIMAL;
  }

  DEVICE void report() {
    double total = 0, gap = 0;
#pragma unroll
    for (int slot = 0; slot < COLUMNS_PER_THREAD; ++slot) {
      const int j = own_column(slot), i = j < m ? owner[j] : NOBODY;
      if (i == NOBODY) continue;
      const double cost = problem.cost(costs[i * pitch + j]);
      total += problem.report_row(i, j, cost, level[i]);
      gap += fabs(cost + price[slot] - level[i]);
      problem.report_price(j, price[slot]);
    }
    total = block.sum(total);
    gap = block.sum(gap);
    if (block.rank() == 0) problem.report_summary(OPTIMAL, total, gap);
  }
};

extern "C" __global__ void __launch_bounds__(1024) solve_by_paths(const __grid_constant__ Task task) {
  const int short_side = min(task.rows, task.cols), long_side = max(task.rows, task.cols);
  double* level = reinterpret_cast<double*>(shared_memory() + GROUP_BYTES);
  int* column = reinterpret_cast<int*>(level + short_side);
  int* owner = column + short_side;
  int* via = owner + long_side;
  int* ids = via + long_side;
  const int tile_offset = (GROUP_BYTES + 16 * short_side + 12 * long_side + 15) / 16 * 16;

  Block block;
  const Problem problem(block, task, blockIdx.x, ids);
  problem.clear_result(block);
  PathSolver solver{block, problem, problem.rows.count, problem.cols.count, level, column, owner, via};
  if (solver.n == 0) {
    if (block.rank() == 0) problem.report_summary(OPTIMAL, 0, 0);
    return;
  }
  for (int j : block.share(solver.m)) owner[j] = NOBODY;
  solver.load(reinterpret_cast<Element*>(shared_memory() + tile_offset),
              (task.shared_bytes - tile_offset) / sizeof(Element),
              reinterpret_cast<Element*>(task.workspace + blockIdx.x * task.workspace_stride));
  Status status = solver.match_greedily();
  if (status == OPTIMAL) status = solver.match_the_rest();
  if (status == OPTIMAL) solver.report();
  else if (block.rank() == 0) problem.report_summary(status);
}
