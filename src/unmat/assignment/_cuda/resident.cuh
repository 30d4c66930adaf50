// A problem whose costs fit in a block's shared memory, and what the searches of one warp over them share.
#include "assignment/_cuda/problem.cuh"

// The narrowest type that orders the stored costs exactly.
using Comparable = decltype(widened(Element()));

DEVICE double warp_least(double x) { return Warp().least(x); }

DEVICE float warp_least(float x) {
  const auto reorder = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
  return __int_as_float(reorder(__reduce_min_sync(ALL_LANES, reorder(__float_as_int(x)))));
}

// A search's step is one chain of dependent instructions, so distances are compared as integers, which
// order as non-negative doubles do and take fewer cycles.
constexpr i64 UNREACHED = 0x7ff0000000000000;

struct Nearest {
  i64 distance;
  u32 label;  // the least, of those that tie
};

DEVICE Nearest nearest_of_warp(const Nearest& own) {
  const int high = __reduce_min_sync(ALL_LANES, int(own.distance >> 32));
  const bool is_near = int(own.distance >> 32) == high;
  const u32 low = Warp().least_word(is_near ? u32(own.distance) : ~0u);
  return {i64(u64(high) << 32 | low), Warp().least_word(is_near && u32(own.distance) == low ? own.label : ~0u)};
}

struct ResidentCosts {
  const Problem& problem;
  Comparable* costs;  // times the sign of args.factor
  const int n = problem.rows.count, m = problem.cols.count;
  const int pitch = m | 1;  // odd, which keeps a column's entries in different banks

  DEVICE bool is_valid(Comparable x) const { return IS_INTEGER ? fabs(double(x)) <= problem.args.magnitude : x == x; }

  DEVICE double scaled(double cost) const { return lesser(problem.args.limit, cost * fabs(problem.args.factor)); }

  // Reads along whichever side is contiguous. FLAT is for a matrix with no gaps and no masks.
  template <bool FLAT>
  DEVICE void copy(Block& block, const Side fast, const Side slow, int fast_pitch, int slow_pitch) {
    constexpr int IN_FLIGHT = FLAT ? 10 : 4;
    const Comparable sign = problem.args.factor < 0 ? -1 : 1;
    const u32 length = fast.count, size = n * m, threads = block.size();
    const u32 reciprocal = ~0u / length;  // exact below, since size * length stays under 2^32
    const auto line_of = [&](u32 flat) { return __umulhi(flat + 1, reciprocal); };
#pragma unroll 1
    for (u32 first = block.rank(); first < size; first += IN_FLIGHT * threads) {
      Element loaded[IN_FLIGHT];
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k) {
        const u32 flat = min(first + k * threads, size - 1), line = line_of(flat);
        const i64 strided = FLAT ? flat : slow.id(line) * slow.stride + fast.id(flat - line * length) * fast.stride;
        loaded[k] = problem.matrix()[strided];
      }
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k) {
        const u32 flat = first + k * threads, line = line_of(flat);
        if (flat < size) costs[line * slow_pitch + (flat - line * length) * fast_pitch] = sign * widened(loaded[k]);
      }
    }
  }

  DEVICE void load(Block& block) {
    const bool down = problem.rows.stride < problem.cols.stride;
    const Side fast = down ? problem.rows : problem.cols, slow = down ? problem.cols : problem.rows;
    if (!fast.ids && !slow.ids && fast.stride == 1 && slow.stride == fast.count)
      copy<true>(block, fast, slow, down ? pitch : 1, down ? 1 : pitch);
    else
      copy<false>(block, fast, slow, down ? pitch : 1, down ? 1 : pitch);
  }

  // Returns the lesser of `known` and `base` plus a pair's cost. The limit's part need not wait for the cost.
  DEVICE i64 relaxed(i64 known, Comparable cost, double base) const {
    const i64 at_limit = min(known, __double_as_longlong(problem.args.limit + base));
    return min(at_limit, __double_as_longlong(cost * fabs(problem.args.factor) + base));
  }
};
