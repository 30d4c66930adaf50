// Picks the best few of a row's values, and a lower bound on all the others.
#include "_core/_cuda/groups.cuh"
#include "_core/_cuda/rng.cuh"

constexpr int LIST = 16;

struct Shortlist {
  int position;  // for ranks below LIST: one pick, best first; -1 when the values run out
  double least;  // -inf if a value is NaN
  double bound;
};

// Modulo 2^32, by Newton's iteration: each step doubles the 3 bits that are right at the start.
DEVICE u32 inverse_of_odd(u32 odd) {
  u32 inverse = odd;
  for (int step = 0; step < 4; ++step) inverse *= 2 - odd * inverse;
  return inverse;
}

// Calls visit(j, value(j)) on this thread's share of 0..count-1, with BATCH loads in flight.
template <int BATCH, class Threads, class Values, class Visit>
DEVICE void visit_values(Threads& threads, int count, Values value, Visit visit) {
  const int size = threads.size();
  int start = 0;
  for (; start + BATCH * size <= count; start += BATCH * size) {
    const int j = start + threads.rank();
    double values[BATCH];
#pragma unroll
    for (int k = 0; k < BATCH; ++k) values[k] = value(j + k * size);
#pragma unroll
    for (int k = 0; k < BATCH; ++k) visit(j + k * size, values[k]);
  }
  for (int j = start + threads.rank(); j < count; j += BATCH / 2 * size) {
    double values[BATCH / 2];
#pragma unroll
    for (int k = 0; k < BATCH / 2; ++k) values[k] = value(min(j + k * size, count - 1));
#pragma unroll
    for (int k = 0; k < BATCH / 2; ++k)
      if (j + k * size < count) visit(j + k * size, values[k]);
  }
}

// `threads` is a warp or a block. Values within `width` of the least count as ties. Ties are ordered
// by a hash of the row, so that equal rows get different lists; the diagonal comes first, so that a
// constant matrix gives the identity.
//
// A second pass turns each value into a 32-bit key: the leading bits of its excess over the least,
// then its scrambled position. Each thread keeps its three smallest keys, at five instructions a value.
template <int BATCH, class Threads, class Values>
DEVICE Shortlist shortlist(Threads& threads, int row, int count, double width, Values value) {
  double least = INF;
  bool valid = true;
  visit_values<BATCH>(threads, count, value, [&](int, double x) {
    least = lesser(least, x);
    valid &= x == x;
  });
  least = threads.least(valid ? least : -INF);
  if (!(fabs(least) < INF)) return {-1, least, least};

  constexpr u32 NONE = ~0u;
  const u32 position_bits = (1u << (32 - __clz(count - 1))) - 1, scramble = mix(row + 1) | 1;
  u32 first = NONE, second = NONE, third = NONE;
  visit_values<BATCH>(threads, count, value, [&](int j, double x) {
    const u32 excess = u32(max(__double2hiint(x - least - width), 0)) << 1;
    const u32 key = (excess & ~position_bits) | ((j - row) * scramble & position_bits);
    third = min(third, max(second, key));
    second = min(second, max(first, key));
    first = min(first, key);
  });

  const u32 forgotten = threads.rank() + 3 * threads.size() < count ? third : NONE;  // no dropped key is smaller
  u32 pick = NONE;
#pragma unroll 4
  for (int slot = 0; slot < LIST; ++slot) {
    const u32 best = threads.least_word(first);
    if (slot == threads.rank()) pick = best;
    if (first == best) first = second, second = third, third = NONE;
  }
  const u32 rest = threads.least_word(min(first, forgotten));
  const double excess = rest == NONE ? INF : __hiloint2double((rest & ~position_bits) >> 1, 0);
  const int position = (pick * inverse_of_odd(scramble) + row) & position_bits;
  return {pick == NONE ? -1 : position, least, excess == 0 ? least : least + (width + excess)};
}
