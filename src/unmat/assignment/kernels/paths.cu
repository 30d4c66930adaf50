// Shortest augmenting paths, for problems with few rows. One block per problem; thread t owns
// columns t, t + threads, ... and keeps their state in registers during a search.
// Invariant: cost + price - level >= 0 everywhere, and 0 on matched pairs; a column that is
// unmatched has price 0.
#include "assignment/kernels/problem.cuh"

constexpr int MAX_THREADS = 640;  // leaves 96 registers a thread, so that nothing spills
constexpr int COLUMNS_PER_THREAD = 4;
constexpr int NOBODY = 0x7fffffff;  // larger than any row, so that atomicMin can claim a column

struct PathSolver {
  Block& block;
  const Problem& problem;
  const int n, m;
  double* level;     // per row: its dual
  int* column;       // per row: its column, or -1
  double* price;     // per column
  double* distance;  // per column that the search has scanned
  int* owner;        // per column: its row, or NOBODY
  int* via;          // per scanned column: the row from which the search reached it
  const Element* costs = nullptr;  // a copy with contiguous rows, `pitch` apart
  int pitch = 0;

  DEVICE int own_column(int slot) const { return block.rank() + slot * block.size(); }

  // Copies columns first..first+width-1 into `tile`, reading along whichever side is contiguous.
  DEVICE void load_tile(Element* tile, int tile_pitch, int first, int width) {
    constexpr int IN_FLIGHT = 6;
    const bool down = problem.rows.stride < problem.cols.stride;
    const Side fast = down ? problem.rows : problem.cols, slow = down ? problem.cols : problem.rows;
    const u32 length = down ? n : width, lines = down ? width : n;
    const int first_along = down ? 0 : first, first_line = down ? first : 0;
    const int along_pitch = down ? tile_pitch : 1, line_pitch = down ? 1 : tile_pitch;
    const u32 line_step = block.size() / length, along_step = block.size() - line_step * length;
    u32 line = block.rank() / length, along = block.rank() - line * length;
    while (line < lines) {
      Element loaded[IN_FLIGHT];
      int place[IN_FLIGHT];
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k) {
        place[k] = line < lines ? int(line * line_pitch + along * along_pitch) : -1;
        const u32 at_line = slow.id(first_line + min(line, lines - 1)), at_along = fast.id(first_along + along);
        loaded[k] = problem.matrix()[at_line * slow.stride + at_along * fast.stride];
        along += along_step;
        line += line_step + (along >= length);
        along = min(along, along - length);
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
  //
  // A step is one long chain of dependent instructions, so it has no branches: a column that is
  // scanned, or past the end, has an infinite price and key.
  DEVICE bool augment(int start) {
    // Distances are never negative, which frees the sign bit: shifted out, it makes room for a
    // low bit that sends ties to an unmatched column and so ends the search.
    constexpr u64 UNREACHED = 0x7ffULL << 53;
    u64 key[COLUMNS_PER_THREAD];
    u32 tag[COLUMNS_PER_THREAD];  // the column, then its owner plus one
    double open_price[COLUMNS_PER_THREAD];
    int from[COLUMNS_PER_THREAD] = {};
#pragma unroll
    for (int slot = 0; slot < COLUMNS_PER_THREAD; ++slot) {
      const int j = own_column(slot), row = owner[min(j, m - 1)];
      key[slot] = UNREACHED;
      tag[slot] = j << 16 | (row == NOBODY ? 0 : row + 1);
      open_price[slot] = j < m ? price[j] : INF;
    }
    Block::Tagged nearest;
    double reached = 0;
    for (int i = start; i >= 0; i = int(nearest.tag & 0xffff) - 1) {
      const double row_level = level[i];
      Block::Tagged own[COLUMNS_PER_THREAD];
#pragma unroll
      for (int slot = 0; slot < COLUMNS_PER_THREAD; ++slot) {
        const double cost = problem.cost(costs[i * pitch + min(own_column(slot), m - 1)]);
        const double through = greater(reached, reached + (cost + open_price[slot] - row_level));
        const u64 offered = u64(__double_as_longlong(through)) << 1 | ((tag[slot] & 0xffff) != 0);
        from[slot] = offered < key[slot] ? i : from[slot];
        key[slot] = Least::pair(offered, key[slot]);
        own[slot] = {key[slot], tag[slot]};
      }
      const auto nearer = [](Block::Tagged a, Block::Tagged b) { return b.key < a.key ? b : a; };
      nearest = block.least_tagged(nearer(nearer(own[0], own[1]), nearer(own[2], own[3])));
      if (nearest.key >= UNREACHED) return false;
      reached = __longlong_as_double(nearest.key >> 1);
#pragma unroll
      for (int slot = 0; slot < COLUMNS_PER_THREAD; ++slot) {
        if (tag[slot] != nearest.tag) continue;
        key[slot] = UNREACHED;
        open_price[slot] = INF;
        distance[own_column(slot)] = reached;
        via[own_column(slot)] = from[slot];
      }
    }
#pragma unroll
    for (int slot = 0; slot < COLUMNS_PER_THREAD; ++slot) {
      const int j = own_column(slot), row = int(tag[slot] & 0xffff) - 1;
      if (j >= m || open_price[slot] < INF || row < 0) continue;
      price[j] += reached - distance[j];
      level[row] += reached - distance[j];
    }
    block.sync();
    if (block.rank() == 0) {
      level[start] += reached;
      for (int j = nearest.tag >> 16; j >= 0;) {
        const int i = owner[j] = via[j], left = column[i];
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
    for (int i : block.share(n)) {
      const int j = column[i];
      const double cost = problem.cost(costs[i * pitch + j]);
      total += problem.report_row(i, j, cost, level[i]);
      gap += fabs(cost + price[j] - level[i]);
      problem.report_price(j, price[j]);
    }
    total = block.sum(total);
    gap = block.sum(gap);
    if (block.rank() == 0) problem.report_summary(OPTIMAL, total, gap);
  }
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) solve_by_paths(const __grid_constant__ Task task) {
  const int short_side = min(int(task.rows), int(task.cols)), long_side = max(int(task.rows), int(task.cols));
  double* level = reinterpret_cast<double*>(shared_memory() + GROUP_BYTES);
  double* price = level + short_side;
  double* distance = price + long_side;
  int* column = reinterpret_cast<int*>(distance + long_side);
  int* owner = column + short_side;
  int* via = owner + long_side;
  int* ids = via + long_side;
  const int tile_offset = (GROUP_BYTES + 16 * short_side + 28 * long_side + 15) / 16 * 16;

  Block block;
  const Problem problem(block, task, blockIdx.x, ids);
  problem.clear_result(block);
  const int n = problem.rows.count, m = problem.cols.count;
  if (n == 0) {
    if (block.rank() == 0) problem.report_summary(OPTIMAL, 0, 0);
    return;
  }
  for (int j : block.share(m)) owner[j] = NOBODY, price[j] = 0;
  PathSolver solver{block, problem, n, m, level, column, price, distance, owner, via};
  solver.load(reinterpret_cast<Element*>(shared_memory() + tile_offset),
              u32(task.shared_bytes - tile_offset) / sizeof(Element),
              reinterpret_cast<Element*>(task.workspace + blockIdx.x * task.workspace_stride));

  // Loading wants many threads, but each extra warp slows a step of the search.
  block.threads = (m + 32 * COLUMNS_PER_THREAD - 1) / (32 * COLUMNS_PER_THREAD) * 32;
  if (block.rank() >= block.threads) return;
  Status status = solver.match_greedily();
  if (status == OPTIMAL) status = solver.match_the_rest();
  if (status == OPTIMAL) solver.report();
  else if (block.rank() == 0) problem.report_summary(status);
}
