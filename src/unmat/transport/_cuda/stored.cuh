// A pass over stored costs of any strides, which totals every row or every column.
#include "transport/_cuda/state.cuh"

using Cost = COST;

struct StoredArgs {
  const Cost* costs;
  i64 batch_stride;
  i64 row_stride;
  i64 col_stride;
  i64 aligned;  // each row is whole Quads
  i64 arrays_at;  // byte offsets in shared memory, or 0 for what stays in global memory
  i64 costs_at;
  i64 pitch;  // of the rows in shared memory
  i64 row_lanes;  // how many lanes share a line, and how many pieces it is cut into
  i64 row_pieces;
  i64 col_lanes;
  i64 col_pieces;
};

struct alignas(sizeof(Cost) == 2 ? 8 : 16) Quad { Cost at[4]; };

struct Matrix {
  const Cost* costs;
  i64 row_stride, col_stride;
  bool aligned;
};

template <class T>
DEVICE T* on_chip(i64 offset) { return offset ? reinterpret_cast<T*>(shared_memory() + offset) : nullptr; }

// Returns the problem's costs, after copying them to shared memory if they have a place there.
// The caller's next barrier completes the copy.
DEVICE Matrix place_costs(const Problem& problem, const StoredArgs& args) {
  const Cost* source = args.costs + problem.number() * args.batch_stride;
  Cost* target = on_chip<Cost>(args.costs_at);
  if (!target) return {source, args.row_stride, args.col_stride, bool(args.aligned)};
  const u32 rows = problem.args.rows, cols = problem.args.cols, pitch = args.pitch;
  if (args.aligned) {
#pragma unroll 8
    for (u32 k = 4 * threadIdx.x; k < rows * cols; k += 4 * blockDim.x) {
      const u32 row = k / cols, column = k % cols;
      const Quad quad = *reinterpret_cast<const Quad*>(source + row * args.row_stride + column);
      if (pitch % 4 == 0) *reinterpret_cast<Quad*>(target + row * pitch + column) = quad;
      else for (int e = 0; e < 4; ++e) target[row * pitch + column + e] = quad.at[e];
    }
  } else {
#pragma unroll 4
    for (u32 k = threadIdx.x; k < rows * cols; k += blockDim.x)
      target[k / cols * pitch + k % cols] = source[k / cols * args.row_stride + k % cols * args.col_stride];
  }
  return {target, pitch, 1, pitch % 4 == 0};
}

template <class Method>
DEVICE Partials<double> partials_of(const Problem& problem, Side side, int pieces) {
  return {problem.array(Method::ARRAYS), pieces, problem.count(side)};
}

// A thread has IN_FLIGHT loads under way, and fewer for what is left at the end.
template <int IN_FLIGHT = sizeof(Cost) == 8 ? 8 : 16, class Total>
DEVICE void total_piece(Total& total, const Cost* cost, i64 stride, const double* bias, int step, int count) {
  // A line that takes no part may hold NaN costs, and they must not count.
  const auto value_of = [](double bias, Cost cost) { return bias == -INF ? bias : bias - widened(cost); };
#pragma unroll 1
  for (; count >= IN_FLIGHT; count -= IN_FLIGHT) {
    Cost costs[IN_FLIGHT];
    double values[IN_FLIGHT];
    for (Cost& loaded : costs) loaded = *cost, cost += stride;
    for (int k = 0; k < IN_FLIGHT; ++k, bias += step) values[k] = value_of(*bias, costs[k]);
    total.add(values);
  }
  if constexpr (IN_FLIGHT > 1) total_piece<(IN_FLIGHT > 8 ? 4 : 1)>(total, cost, stride, bias, step, count);
}

// Ends with a barrier, and returns the function that gives a line's total.
template <class Method>
DEVICE auto reduce_lines(Problem& problem, const StoredArgs& args, const Matrix& matrix, Side side) {
  const int lanes = side == ROWS ? args.row_lanes : args.col_lanes, lines_per_warp = 32 / lanes;
  const auto partials = partials_of<Method>(problem, side, side == ROWS ? args.row_pieces : args.col_pieces);
  const i64 line_stride = side == ROWS ? matrix.row_stride : matrix.col_stride;
  const i64 stride = side == ROWS ? matrix.col_stride : matrix.row_stride;
  const int length = problem.count(opposite(side)), span = (length - 1) / partials.pieces + 1;
  const int bundles = (partials.lines - 1) / lines_per_warp + 1;
  for (int job = problem.team.warp(); job < bundles * partials.pieces; job += problem.team.warps()) {
    const int piece = job / bundles, line = job % bundles * lines_per_warp + lane() / lanes;
    const bool live = line < partials.lines && problem.array(WEIGHT, side)[line] != 0;
    const int first = piece * span + lane() % lanes, stop = min(length, (piece + 1) * span);
    typename Method::Total total(problem, side, live ? line : 0);
    if (live && first < stop)
      total_piece(total, matrix.costs + line * line_stride + first * stride, lanes * stride,
                  problem.array(BIAS, opposite(side)) + first, lanes, (stop - first - 1) / lanes + 1);
    for (int distance = lanes / 2; distance > 0; distance /= 2) total.merge_lane(distance);
    if (live && lane() % lanes == 0) total.store(partials, piece, line);
  }
  problem.team.sync();
  return merged<Method>(problem, side, partials);
}

// Starts the solve or picks it up. Returns whether there is anything left to do.
template <class Method>
DEVICE bool enter(Problem& problem) {
  if (problem.rounds.first_round == 0) Method::begin(problem);
  else problem.resume();
  if (problem.progress.done) return false;
  problem.team.sync();
  return true;
}
