// Picks the best few of a row's values, and a lower bound on all the others.
#include "_core/kernels/groups.cuh"

constexpr int LIST = 16;

struct Shortlist {
  int position;  // for ranks below LIST: one pick, best first; -1 when the finite values run out
  double least;
  double bound;
};

DEVICE u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// `threads` is a warp, or a block whose size is a power of two. Values within `width` of the least
// count as ties. Ties are ordered by a hash of the row, so that equal rows get different lists; the
// diagonal comes first, so that a constant matrix gives the identity.
//
// A second pass turns each value into a 32-bit key: the leading bits of its excess over the least,
// then its scrambled position. Each thread keeps its three smallest keys, at five instructions a value.
template <class Threads, class Values>
DEVICE Shortlist shortlist(Threads& threads, int row, int count, double width, Values value) {
  constexpr u32 NONE = 0xffe00000u;  // the key of +inf
  const int rank = threads.rank(), size = threads.size();
  double least = INF;
#pragma unroll 8
  for (int j = rank; j < count; j += size) {
    const double x = value(j);
    least = x < least ? x : least;
  }
  least = threads.least(least);
  if (!(fabs(least) < INF)) return {-1, least, least};

  const int steps = (count + size - 1) / size;
  const u32 step_bits = (1u << (32 - __clz(steps - 1))) - 1, row_hash = mix(row + 1);
  const auto scramble = [&](int of_rank) {
    return of_rank == (row & (size - 1)) ? u32(row / size) : mix(row_hash + of_rank);
  };
  const u32 own_scramble = scramble(rank);
  u32 first = NONE, second = NONE, third = NONE, step = 0;
#pragma unroll 8
  for (int j = rank; j < count; j += size, ++step) {
    const u32 excess = u32(max(__double2hiint(value(j) - least - width), 0)) << 1;
    const u32 key = (excess & ~step_bits) | ((step ^ own_scramble) & step_bits);
    third = min(third, max(second, key));
    second = min(second, max(first, key));
    first = min(first, key);
  }

  const u32 tie_order = ((rank - row) * (row_hash | 1) & (size - 1)) << 10 | rank;
  const u32 forgotten = steps > 3 ? third : NONE;  // no key that this thread dropped is smaller
  u64 pick = ~0ULL;
  for (int slot = 0; slot < LIST; ++slot) {
    const u64 best = threads.least_key(u64(first) << 32 | tie_order);
    if (slot == rank) pick = best;
    if (u32(best) == tie_order) first = second, second = third, third = NONE;
  }
  const u32 rest = u32(threads.least_key(min(first, forgotten))) & ~step_bits;
  const double bound = rest == 0 ? least : least + (width + __hiloint2double(rest >> 1, 0));
  const u32 key = pick >> 32;
  const int picked_rank = pick & 1023;
  return {key < NONE ? int((key ^ scramble(picked_rank)) & step_bits) * size + picked_rank : -1, least, bound};
}
