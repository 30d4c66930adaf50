// One block lists one query head's tokens. It picks the best stretches by their maxima, scores their keys again,
// and picks the best of those, so it holds a few times sqrt(N k) numbers whatever the scores are.
// With RERANKS it picks more than it needs, and then the best by the true keys.
#include "attention/_cuda/maxima.cuh"
#include "attention/_cuda/vectors.cuh"

struct SelectArgs {
  IndexArgs index;
  BudgetArgs budget;
  VectorsArgs true_keys;
  i64 true_tokens;
  const Query* query;
  i64 top_k;
  i64 candidates;  // top_k, or twice that
  i64 slack;  // how many stretches too many may be picked, to save a pass
  const Quad* maxima;  // from survey_keys; without them, the block finds its own
  i64 maxima_stride;
  i64 list_size;
  char* spill;  // room for each block's table and lists, if TABLE_SPILLS or LISTS_SPILL from shared memory
  i64 spill_bytes;
  i64* indices;
  i64* lengths;
  i64 budget_size;
  i64 copies;  // heads that get this list
  char* marks;  // if given, rows of the index's capacity that get `mark` at each listed token
  i64 mark_bytes;
  i64 mark;
};

constexpr MeritRange EVERY_MERIT = {NAN_MERIT, ~0u};
constexpr int PICKER_BYTES = 8592;
static_assert(sizeof(Picker<THREADS>) == PICKER_BYTES);

DEVICE Picker<THREADS>& picker() { return *reinterpret_cast<Picker<THREADS>*>(shared_memory()); }

DEVICE char* workspace(const SelectArgs& args, bool spills) {
  return spills ? args.spill + blockIdx.x * args.spill_bytes : shared_memory() + sizeof(Picker<THREADS>);
}

struct Selector {
  const SelectArgs& args;
  const Table<1>& table;
  const Tokens tokens;
  const Contest contest;
  const Run* runs;
  u32 *stretches, *picks, *merits;

  DEVICE Selector(const SelectArgs& args, const Table<1>& table, Tokens tokens)
      : args(args), table(table), tokens(tokens), contest(args.budget, tokens.count) {
    runs = runs_of(args.index, blockIdx.x / GROUP);
    stretches = reinterpret_cast<u32*>(workspace(args, LISTS_SPILL) + (LISTS_SPILL == TABLE_SPILLS) * Table<1>::BYTES);
    picks = stretches + int(args.list_size);
    merits = picks + int(args.list_size);
  }

  DEVICE Quad* quads() const { return reinterpret_cast<Quad*>(merits); }

  // Puts the maxima in `merits`, filled up to whole quads, and returns this thread's range of them.
  DEVICE MeritRange take_maxima(const Quad* maxima) {
    constexpr int AT_ONCE = 4;
    MeritRange range = {~0u, 0};
#pragma unroll 1
    for (int first = threadIdx.x; 4 * first < contest.stretches; first += AT_ONCE * THREADS) {
      Quad seen[AT_ONCE];
#pragma unroll
      for (int k = 0; k < AT_ONCE; ++k)
        if (4 * (first + k * THREADS) < contest.stretches) seen[k] = maxima[first + k * THREADS];
#pragma unroll
      for (int k = 0; k < AT_ONCE; ++k) {
        const int left = contest.stretches - 4 * (first + k * THREADS);
        if (left <= 0) break;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (j >= left) seen[k].at[j] = NO_MERIT;
          else range = {min(range.low, seen[k].at[j]), max(range.high, seen[k].at[j])};
        }
        quads()[first + k * THREADS] = seen[k];
      }
    }
    return range;
  }

  // Returns how many it lists. `range` gets one that the best `wanted` of their keys are in.
  DEVICE int pick_stretches(int wanted, MeritRange& range) {
    if (contest.stretches <= wanted + int(args.slack)) {
#pragma unroll 1
      for (int at = threadIdx.x; at < contest.stretches; at += THREADS) stretches[at] = at;
      __syncthreads();
      range = EVERY_MERIT;
      return contest.stretches;
    }
    if (args.maxima) {
      range = take_maxima(args.maxima + blockIdx.x * args.maxima_stride / 4);
    } else {
      find_maxima(table, runs, contest, threadIdx.x, THREADS, merits, 0, 1);
      __syncthreads();
      range = take_maxima(quads());
    }
    range = picker().united(range);
    const int count = (contest.stretches + 3) / 4;
    const Cut cut = picker().find_cut(quads(), count, range, wanted, args.slack);
    range.low = cut.least_taken();
    return picker().collect(quads(), count, cut, stretches);
  }

  // The rank of a key of the listed stretches.
  DEVICE int rank_of(int key) const {
    return contest.start + (stretches[key >> contest.shift] << contest.shift) + (key & (1 << contest.shift) - 1);
  }

  DEVICE void score_stretches(int keys) {
    constexpr int AT_ONCE = RUN == 8 || WIDTH > 16 ? 1 : 3;
    struct alignas(RUN < 4 ? 4 * RUN : 16) RunMerits { u32 at[RUN]; };
#pragma unroll 1
    for (int first = threadIdx.x * RUN; first < keys; first += AT_ONCE * THREADS * RUN) {
      Run held[AT_ONCE];
      int ranks[AT_ONCE];
#pragma unroll
      for (int k = 0; k < AT_ONCE; ++k) {
        ranks[k] = rank_of(min(first + k * THREADS * RUN, keys - RUN));
        held[k] = runs[u32(min(ranks[k], contest.end - 1)) / RUN];
      }
#pragma unroll
      for (int k = 0; k < AT_ONCE; ++k) {
        if (first + k * THREADS * RUN >= keys) break;
        RunMerits own;
#pragma unroll
        for (int key = 0; key < RUN; ++key) {
          const u32 merit = merit_of(table.score(held[k], key).of[0]);
          own.at[key] = contest.includes(ranks[k] + key) ? merit : NO_MERIT;
        }
        *reinterpret_cast<RunMerits*>(merits + first + k * THREADS * RUN) = own;
      }
    }
    __syncthreads();
  }

  DEVICE void pick_keys(int wanted) {
    MeritRange range;
    const int keys = pick_stretches(wanted, range) << contest.shift;
    score_stretches(keys);
    picker().collect(quads(), keys / 4, picker().find_cut(quads(), keys / 4, range, wanted, 0), picks);
  }

  // Leaves the candidates' ranks in `picks`, and in `stretches` which of them are the best by the true keys.
  DEVICE void rerank(int candidates, int wanted) {
    constexpr int CREWS = THREADS / CREW;
    const u32 row = blockIdx.x / GROUP, kv_heads = args.index.kv_heads;
    const int count = (candidates + 3) / 4;
    for (int at = threadIdx.x; at < 4 * count; at += THREADS) {
      if (at < candidates) picks[at] = rank_of(picks[at]);
      else merits[at] = NO_MERIT;
    }
    const Probe probe(args.query + i64(blockIdx.x) * DIMENSIONS_IN_ALL, 1);
    const Vectors true_keys(args.true_keys, row / kv_heads, row % kv_heads);
    __syncthreads();
    for (int done = 0; done < candidates; done += VECTORS_AT_ONCE * CREWS) {
      Vector keys[VECTORS_AT_ONCE];
#pragma unroll
      for (int k = 0; k < VECTORS_AT_ONCE; ++k) {
        const int token = tokens.position(picks[min(done + k * CREWS + int(threadIdx.x / CREW), candidates - 1)]);
        keys[k] = true_keys.load(token, token < int(args.true_tokens));
      }
#pragma unroll
      for (int k = 0; k < VECTORS_AT_ONCE; ++k) {
        const int at = done + k * CREWS + threadIdx.x / CREW;
        const float exact = probe.dot(keys[k]);
        if (at < candidates && lane() % CREW == 0) merits[at] = merit_of(exact);
      }
    }
    __syncthreads();
    picker().collect(quads(), count, picker().find_cut(quads(), count, EVERY_MERIT, wanted, 0), stretches);
  }

  DEVICE void mark(int position) const {
    char* const at = args.marks + (blockIdx.x * args.index.capacity + position) * args.mark_bytes;
#pragma unroll 1
    for (int byte = 0; byte < int(args.mark_bytes); ++byte) at[byte] = args.mark >> 8 * byte;
  }

  DEVICE void write_list(int count, bool reranked) {
    const int tail = contest.head + count, length = tail + tokens.count - contest.end;
    const int size = args.budget_size, copies = args.copies;
    const i64 first_head = i64(blockIdx.x) * copies;
#pragma unroll 1
    for (int at = threadIdx.x; at < size; at += THREADS) {
      const int pick = at - contest.head;
      int rank = pick < 0 ? at : contest.end + at - tail;
      if (u32(pick) < u32(count)) rank = reranked ? picks[stretches[pick]] : rank_of(picks[pick]);
      const int position = at < length ? tokens.position(rank) : -1;
      i64* target = args.indices + first_head * size + at;
#pragma unroll 1
      for (int copy = 0; copy < copies; ++copy, target += size) *target = position;
      if (args.marks && at < length) mark(position);
    }
#pragma unroll 1
    for (int copy = threadIdx.x; copy < copies; copy += THREADS) args.lengths[first_head + copy] = length;
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void select_tokens(const __grid_constant__ SelectArgs args) {
  const Tokens tokens(args.index, blockIdx.x / GROUP);
  const Table<1> table(workspace(args, TABLE_SPILLS));
  picker().reset();
  table.build(args.index, blockIdx.x / GROUP, args.query + i64(blockIdx.x) * DIMENSIONS_IN_ALL, 1);
  Selector selector(args, table, tokens);
  const int competing = selector.contest.end - selector.contest.begin;
  const int wanted = min(int(args.top_k), competing), candidates = min(int(args.candidates), competing);
  const bool reranks = RERANKS && wanted < candidates;
  if (wanted) selector.pick_keys(candidates);
  if (reranks) selector.rerank(candidates, wanted);
  selector.write_list(wanted, reranks);
}
