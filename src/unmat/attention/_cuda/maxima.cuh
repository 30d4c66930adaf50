// The best merit in each stretch of 2^shift keys. The k best keys lie in the k best stretches.
#include "_core/_cuda/topk.cuh"
#include "attention/_cuda/table.cuh"

struct BudgetArgs {
  i64 sink;
  i64 window;
  i64 first;  // the least rank that has a code
  i64 shift;  // 3 to 8
};

// The ranks before `head` and from `end` on are always listed. Those from `begin` to `end` compete.
struct Contest {
  int head, begin, end, shift, start, stretches;  // The first stretch has the rank `start`.

  DEVICE Contest(const BudgetArgs& budget, int count) : shift(budget.shift) {
    head = min(int(budget.sink), count);
    end = max(head, count - int(budget.window));
    begin = min(max(head, int(budget.first)), end);
    start = begin >> shift << shift;
    stretches = begin < end ? (end - 1 - start >> shift) + 1 : 0;
  }
  DEVICE bool includes(int rank) const { return u32(rank - begin) < u32(end - begin); }
  DEVICE bool includes_all(int first, int count) const { return first >= begin && first + count <= end; }
};

// Of the eight keys from rank `first` on. Only a warp at an end of the contest needs it CAREFUL.
template <bool CAREFUL, int HEADS>
DEVICE Scores<HEADS> best_of_eight(const Table<HEADS>& table, const Run* runs, const Contest& contest, int first) {
  // As many runs as the registers of a block of this size have room for.
  constexpr int AT_ONCE = WIDTH <= 8 || (WIDTH == 16 && THREADS <= 512) ? 8 / RUN : WIDTH == 16 ? 4 : 1;
  Scores<HEADS> best;
#pragma unroll
  for (float& score : best.of) score = __int_as_float(0x7fc00000);  // fmaxf passes over NaN
  if (CAREFUL && first >= contest.end) return best;
#pragma unroll 1
  for (int done = 0; done < 8; done += AT_ONCE * RUN) {
    Run held[AT_ONCE];
#pragma unroll
    for (int k = 0; k < AT_ONCE; ++k) held[k] = runs[u32(first + done) / RUN + k];
#pragma unroll
    for (int key = 0; key < AT_ONCE * RUN; ++key) {
      const Scores<HEADS> scores = table.score(held[key / RUN], key % RUN);
#pragma unroll
      for (int head = 0; head < HEADS; ++head)
        if (!CAREFUL || contest.includes(first + done + key)) best.of[head] = fmaxf(best.of[head], scores.of[head]);
    }
  }
  return best;
}

// `thread` is this one's number among the `threads` that share the work. A head's maxima are `stride` apart
// from the next one's, and only the first `heads` are written.
template <int HEADS>
DEVICE void find_maxima(const Table<HEADS>& table, const Run* runs, const Contest& contest, int thread, int threads,
                        u32* maxima, i64 stride, int heads) {
  const int lanes = 1 << contest.shift - 3;
#pragma unroll 1
  for (int octet = thread; contest.start + 8 * (octet - lane()) < contest.end; octet += threads) {
    const int first = contest.start + 8 * octet;
    const bool inside = contest.includes_all(first - 8 * lane(), 8 * 32);
    Scores<HEADS> best = inside ? best_of_eight<false>(table, runs, contest, first)
                                : best_of_eight<true>(table, runs, contest, first);
#pragma unroll 1
    for (int gap = 1; gap < lanes; gap *= 2)
#pragma unroll
      for (float& score : best.of) score = fmaxf(score, __shfl_xor_sync(ALL_LANES, score, gap));
    if (first >= contest.end || octet & lanes - 1) continue;
#pragma unroll
    for (int head = 0; head < HEADS; ++head)
      if (head < heads) maxima[head * stride + (octet >> contest.shift - 3)] = merit_of(best.of[head]);
  }
}
