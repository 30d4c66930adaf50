// A thread block finds a query's best rows from its groups' bounds. It takes the groups with the highest, and keeps
// their rows whose merits reach the lowest of these bounds. If it keeps k, no other group can matter. Otherwise, which
// is rare, it starts again with more groups. Only a row whose own bound is high enough is scored in doubles.
// Ties go to the lower row. For a long list, an earlier launch splits the first try among many blocks.
#include "lattice/_cuda/merits.cuh"
#include "lattice/_cuda/row_tiles.cuh"

constexpr int MAX_K = 2 * THREADS, ROOM = 4 * THREADS, SLOTS = 4 * THREADS;

struct alignas(16) Candidate {
  double merit;
  i64 row;
  DEVICE bool beats(Candidate other) const { return merit > other.merit || (merit == other.merit && row < other.row); }
};

struct RefineGroupsArgs {
  CodesArgs matrix;  // Its groups come in fours.
  QueriesArgs source;
  MeritArgs merits;
  const i64* ids;  // or null
  const double* rotated;
  const u32* bounds;
  Candidate* carried;  // [queries, k]: the best before `first_row`, and then rows of -1
  Candidate* split_lists;  // [queries, splits, k], likewise
  char* scores;
  i64* found;
  i64 group_rows;
  i64 k;
  i64 splits;  // of a query, or 0
  i64 is_split;
  i64 scores_are_doubles;
};

struct Shared {
  BankedCodebook codebook;
  Candidate list[ROOM];
  union {
    Quad maxima[THREADS];
    u32 picks[SLOTS];
  };
  Picker<THREADS> picker;
  int listed, picked;
};
constexpr int SHARED_BYTES = 41 * 1024 + 80 * THREADS;
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

// The best rows so far. Its methods end with a barrier, and all threads have the same fields.
struct Shortlist {
  const int k;
  int count = 0;
  Candidate last = {-INF, -1};  // the k-th at the last sort, if there was one

  DEVICE void restore(const Candidate* carried) {
    __syncthreads();
    if (threadIdx.x == 0) shared().listed = 0;
    __syncthreads();
    for (int at = threadIdx.x; carried && at < k; at += THREADS)
      if (const Candidate own = carried[at]; own.row >= 0) shared().list[at] = own, atomicMax(&shared().listed, at + 1);
    __syncthreads();
    count = shared().listed, last = count == k ? shared().list[k - 1] : Candidate{-INF, -1};
    __syncthreads();
  }

  // It goes on refusing what could not enter it.
  DEVICE void forget_rows() {
    if (threadIdx.x == 0) shared().listed = 0;
    count = 0;
    __syncthreads();
  }

  DEVICE Candidate at(int place) const { return place < count ? shared().list[place] : Candidate{-INF, -1}; }

  DEVICE void offer(Candidate own, bool is_wanted) {
    if (is_wanted && own.beats(last)) shared().list[atomicAdd(&shared().listed, 1)] = own;
    __syncthreads();
    count = shared().listed;
    __syncthreads();
    if (count > ROOM - THREADS) keep_best();
  }

  DEVICE void sort_by_counting() {
    const bool has_one = threadIdx.x < count;
    const Candidate own = has_one ? shared().list[threadIdx.x] : last;
    int place = 0;
#pragma unroll 4
    for (int at = has_one ? 0 : count; at < count; ++at) place += shared().list[at].beats(own);
    __syncthreads();
    if (has_one) shared().list[place] = own;
    __syncthreads();
  }

  // Every exchange goes the same way, so that any count will do.
  DEVICE void sort_bitonically() {
    Candidate* list = shared().list;
    for (int span = 1; span < count; span *= 2)
      for (int gap = span; gap > 0; gap /= 2) {
        for (int pair = threadIdx.x; pair < count; pair += THREADS) {
          const int low = pair + (pair & -gap), high = gap == span ? low ^ 2 * span - 1 : low + gap;
          if (high >= count) continue;
          const Candidate first = list[low], second = list[high];
          if (second.beats(first)) list[low] = second, list[high] = first;
        }
        __syncthreads();
      }
  }

  DEVICE void keep_best() {
    count <= THREADS / 2 ? sort_by_counting() : sort_bitonically();
    if (count >= k) count = k, last = shared().list[k - 1];
    if (threadIdx.x == 0) shared().listed = count;
    __syncthreads();
  }
};

// A whole warp works it out.
DEVICE double exact_product(const u8* codes, const double* x, u32 blocks) {
  double sum = 0;
#pragma unroll 2
  for (u32 block = lane(); block < blocks; block += 32) {
    const Run<double, 8> values = reinterpret_cast<const Run<double, 8>*>(x)[block];
    const u8* own = codes + BITS * block;
    const Octet bytes = bytes_of([&](int level) { return shared().codebook.copies[own[level]][lane()]; });
#pragma unroll
    for (int k = 0; k < 8; ++k)
      sum += values.at[k] * (4 * int((k < 4 ? bytes.first : bytes.second) >> k % 4 * 8 & 255) - offset_of(k));
  }
  return Warp().sum(sum);
}

struct Refinement {
  const RefineGroupsArgs& args;
  const CodesArgs& matrix = args.matrix;
  const u32 query = args.is_split ? blockIdx.x / u32(args.splits) : blockIdx.x;
  const QueryTerms& terms = args.source.terms[query];
  const Quad* bounds = reinterpret_cast<const Quad*>(args.bounds + query * matrix.groups);
  Shortlist best = {int(args.k)};
  u32 highest = 0;  // of the bounds that this thread reads

  DEVICE Quad quad_at(int at, int end) const { return at < end ? bounds[at] : Quad(); }

  // The least bound of a group that may hold a row as good as the list's last.
  DEVICE u32 floor() const { return merit_of(__double2float_rd(best.last.merit / terms.unit)); }

  DEVICE double merit_at(u32 bound) const {
    return __uint_as_float(bound ^ (bound >> 31 ? 1u << 31 : ~0u)) * terms.unit;
  }

  // Returns a bound that `wanted` groups reach, or else the floor. Each slot stands for the best of some groups.
  DEVICE u32 cut_for(i64 wanted) {
    Quad maxima = {};
#pragma unroll 1
    for (int at = threadIdx.x, end = matrix.groups / 4; at < end; at += 16 * THREADS) {
      Quad quads[16];  // so that the reads wait together
#pragma unroll
      for (int k = 0; k < 16; ++k) quads[k] = quad_at(at + k * THREADS, end);
#pragma unroll
      for (int k = 0; k < 64; ++k) maxima.at[k % 4] = max(maxima.at[k % 4], quads[k / 4].at[k % 4]);
    }
    const u32 least = floor();
    MeritRange range = {~0u, 0};
    int reaching = 0;
#pragma unroll
    for (u32 bound : maxima.at)
      if (bound >= least) range = {min(range.low, bound), max(range.high, bound)}, ++reaching;
    shared().maxima[threadIdx.x] = maxima, highest = range.high;
    reaching = __reduce_add_sync(ALL_LANES, u32(reaching));
    if (lane() == 0) atomicAdd(&shared().picked, reaching);
    range = shared().picker.united(range);
    u32 cut = least;
    if (shared().picked > wanted)
      cut = shared().picker.find_cut(shared().maxima, THREADS, range, wanted, wanted / 8).least_taken();
    clear_picks();
    return cut;
  }

  DEVICE void clear_picks() const {
    __syncthreads();
    if (threadIdx.x == 0) shared().picked = 0;
    __syncthreads();
  }

  // Lists these quads' groups that reach the cut, as far as there is room. Returns how many do.
  DEVICE int pick(int first, int end, u32 cut) const {
#pragma unroll 1
    for (int at = highest < cut ? end : first + threadIdx.x; at < end; at += 8 * THREADS) {
      Quad quads[8];
      u32 reaching = 0;
#pragma unroll
      for (int k = 0; k < 8; ++k) quads[k] = quad_at(at + k * THREADS, end);
#pragma unroll
      for (int k = 0; k < 32; ++k) reaching |= quads[k / 4].at[k % 4] >= cut ? 1u << k : 0;
      for (; reaching; reaching &= reaching - 1)
        if (const int k = __ffs(reaching) - 1, place = atomicAdd(&shared().picked, 1); place < SLOTS)
          shared().picks[place] = 4 * (at + k / 4 * THREADS) + k % 4;
    }
    __syncthreads();
    const int count = shared().picked;
    clear_picks();
    return count;
  }

  // Returns the bound of the lane's row of a strip.
  DEVICE u32 own_bound(i64 top, const StoredRow& stored) const {
    StripReader reader = {matrix, u32(args.source.steps)};
    Sums sums = {};
    reader.read(top, 0);
    reader.add_strip(sums, top, top, args.source.digits + query / TILE_QUERIES * reader.steps);
    int own = 0;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int sum = __shfl_sync(ALL_LANES, joined(sums.at[k / 2][0][k % 2]), lane() % 8 * 4 + query % TILE_QUERIES);
      if (k == lane() / 8) own = sum + first_sum(terms);
    }
    return bound_of(RowTerms::of(args.merits, stored).raised_merit(own, terms.weight), terms.slack);
  }

  // Returns the merit of the lane's row of a strip, or NaN if that cannot reach the cut.
  DEVICE double own_merit(i64 top, u32 cut) const {
    const StoredRow stored(args.merits, top + lane(), matrix.rows);
    double product = INF - INF;
    for (u32 left = __ballot_sync(ALL_LANES, own_bound(top, stored) >= cut); left; left &= left - 1) {
      const u8* codes = matrix.codes + (top + __ffs(left) - 1) * matrix.blocks * BITS;
      const double exact = exact_product(codes, args.rotated + query * 8 * matrix.blocks, matrix.blocks);
      if (lane() == __ffs(left) - 1) product = exact;
    }
    return product * stored.factor(args.merits) + terms.exact_weight * stored.term(args.merits);
  }

  DEVICE void score_picks(u32 count, u32 cut, double least_merit) {
    const u32 strips = args.group_rows / STRIP_ROWS, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    for (u32 done = 0; done < count * strips; done += WARPS) {
      const u32 at = done + warp, group = shared().picks[min(at / strips, count - 1)], least = max(cut, floor());
      const i64 top = matrix.first_row + (i64(group) * strips + at % strips) * STRIP_ROWS;
      const bool is_wanted = at < count * strips && (done == 0 || reinterpret_cast<const u32*>(bounds)[group] >= least);
      const double merit = is_wanted ? own_merit(top, least) : INF - INF;
      best.offer({merit, top + lane()}, merit >= least_merit);
    }
  }

  // A warp takes a split's list.
  DEVICE void merge_splits() {
    for (int first = 0; first < args.splits; first += WARPS)
      for (int at = lane(), split = first + threadIdx.x / 32;; at += 32) {
        const bool exists = split < args.splits && at < best.k;
        const i64 place = (query * args.splits + split) * best.k + at;
        const Candidate own = exists ? args.split_lists[place] : Candidate{-INF, -1};
        best.offer(own, own.row >= 0);
        if (!__syncthreads_or(lane() == 31 && own.row >= 0)) break;
      }
  }

  // Returns whether the list is then the best.
  DEVICE bool try_groups(i64 wanted, bool is_first) {
    const u32 cut = cut_for(wanted);
    const double least_merit = cut == floor() ? -INF : merit_at(cut);
    int first = 0, end = matrix.groups / 4;
    if (args.is_split) {
      const u32 splits = args.splits, split = blockIdx.x % splits;
      first = end * split / splits, end = end * (split + 1) / splits;
      highest = ~0u;  // The thread now reads other bounds.
      best.forget_rows();
    } else if (args.splits && is_first) {
      merge_splits(), end = 0;
    }
    for (int span = end - first; first < end;) {
      const int count = pick(first, min(first + span, end), max(cut, floor()));
      if (count > SLOTS) span = THREADS;
      else score_picks(count, cut, least_merit), first += span;
    }
    best.keep_best();
    return best.last.merit >= least_merit;
  }

  DEVICE void take_first_rows() {
    const i64 end = min(matrix.rows, matrix.first_row + matrix.groups * args.group_rows);
    for (i64 top = matrix.first_row; top < end && best.count < best.k; top += THREADS)
      best.offer({0, top + threadIdx.x}, StoredRow(args.merits, top + threadIdx.x, end).is_allowed);
    best.keep_best();
  }

  DEVICE void write(i64 place, Candidate own) const {
    const i64 metric = args.merits.metric;
    const double distance = metric == COSINE ? 1 - own.merit : terms.square - 2 * own.merit;
    double score = metric == DOT ? own.merit : greater(distance, 0);
    if (terms.square != terms.square) score = terms.square;
    if (own.row < 0) score = metric == DOT ? -INF : INF;
    if (args.scores_are_doubles) reinterpret_cast<double*>(args.scores)[place] = score;
    else reinterpret_cast<float*>(args.scores)[place] = score;
    args.found[place] = args.ids && own.row >= 0 ? args.ids[own.row] : own.row;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) refine_groups(const __grid_constant__ RefineGroupsArgs args) {
  Codewords().share();
  shared().picker.reset();
  if (threadIdx.x == 0) shared().picked = 0;
  pdl_wait();
  Refinement refinement = {args};
  const i64 query = refinement.query, first_wanted = args.k + args.k / 8 + 4;
  Candidate* carried = args.carried + query * args.k;
  for (i64 wanted = first_wanted;; wanted *= 4) {
    refinement.best.restore(args.matrix.first_row ? carried : nullptr);
    if (refinement.terms.is_flat) refinement.take_first_rows();
    if (refinement.terms.is_flat || refinement.try_groups(wanted, wanted == first_wanted) || args.is_split) break;
  }
  const bool is_last = args.matrix.first_row + args.matrix.groups * args.group_rows >= args.matrix.rows;
  for (int at = threadIdx.x; at < args.k; at += THREADS) {
    const Candidate own = refinement.best.at(at);
    if (args.is_split) args.split_lists[blockIdx.x * args.k + at] = own;
    else if (is_last) refinement.write(query * args.k + at, own);
    else carried[at] = own;
  }
}
