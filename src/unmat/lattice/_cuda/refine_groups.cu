// A thread block finds a query's best rows from its groups' bounds. It scores the rows of the groups with the highest
// bounds in doubles, and keeps those that reach the lowest of these bounds. If it keeps k, no other group can matter.
// Otherwise, which is rare, it starts again with more groups. Ties go to the lower row.
#include "_core/_cuda/topk.cuh"
#include "lattice/_cuda/banked_codebook.cuh"
#include "lattice/_cuda/merits.cuh"

constexpr int MAX_K = 1024, ROOM = 2048, SLOTS = 4 * THREADS, STAGED_WIDTH = 1024;

struct alignas(16) Candidate {
  double merit;
  i64 row;
  DEVICE bool beats(Candidate other) const { return merit > other.merit || (merit == other.merit && row < other.row); }
};

struct RefineGroupsArgs {
  MeritArgs merits;
  const u8* codes;
  const i64* ids;  // or null
  const QueryTerms* terms;
  const double* rotated;
  const u32* bounds;
  Candidate* carried;  // [queries, k]: the best before `first_row`, and then rows of -1
  char* scores;
  i64* found;
  i64 rows;
  i64 blocks;
  i64 first_row;
  i64 groups;  // a multiple of 4
  i64 group_rows;
  i64 k;
  i64 scores_are_doubles;
};

struct Shared {
  BankedCodebook codebook;
  Candidate list[ROOM];
  double query[STAGED_WIDTH];
  union {
    Quad maxima[THREADS];
    u32 picks[SLOTS];
  };
  Picker<THREADS> picker;
  int listed, picked;
};
constexpr int SHARED_BYTES = 89 * 1024;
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

  DEVICE void offer(Candidate own, bool is_wanted) {
    if (is_wanted && own.beats(last)) shared().list[atomicAdd(&shared().listed, 1)] = own;
    __syncthreads();
    count = shared().listed;
    __syncthreads();
    if (count > ROOM - THREADS) keep_best();
  }

  // A bitonic sort in which every exchange goes the same way, so that any count will do.
  DEVICE void keep_best() {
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
    if (count >= k) count = k, last = list[k - 1];
    if (threadIdx.x == 0) shared().listed = count;
    __syncthreads();
  }
};

// With its high word fixed, a double takes an integer without the slow conversion.
DEVICE double exact_product(const u8* codes, const double* x, int pieces) {
  double sums[4] = {};
  Piece coming[2];
  coming[0].read(codes), coming[1].read(codes + sizeof(Piece));
#pragma unroll 1
  for (int piece = 0; piece < pieces; piece += 2, x += 64) {
    const Piece now[2] = {coming[0], coming[1]};
    if (piece + 2 < pieces) codes += sizeof now, coming[0].read(codes), coming[1].read(codes + sizeof(Piece));
#pragma unroll
    for (int block = 0; block < 8; ++block) {
      const Octet bytes = now[block / 4].weights(block % 4);
      const Run<double, 8> values = reinterpret_cast<const Run<double, 8>*>(x)[block];
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const u32 whole = __byte_perm(4 * (k < 4 ? bytes.first : bytes.second), 0, 0x4440 + k % 4);
        sums[k % 4] += values.at[k] * (__hiloint2double(0x43300000, whole) - (0x1p52 + offset_of(k)));
      }
    }
  }
  return sums[0] + sums[1] + (sums[2] + sums[3]);
}

struct Refinement {
  const RefineGroupsArgs& args;
  const QueryTerms terms;
  const double* x;
  const Quad* bounds;
  Shortlist best = {int(args.k)};

  // The least bound of a group that may hold a row as good as the list's last.
  DEVICE u32 floor() const { return merit_of(__double2float_rd(best.last.merit / terms.unit)); }

  DEVICE double merit_at(u32 bound) const {
    return __uint_as_float(bound ^ (bound >> 31 ? 1u << 31 : ~0u)) * terms.unit;
  }

  // Returns a bound that `wanted` groups reach, or else the floor. Each slot stands for the best of some groups.
  DEVICE u32 cut_for(i64 wanted) const {
    Quad maxima = {};
#pragma unroll 8
    for (int at = threadIdx.x; at < args.groups / 4; at += THREADS) {
      const Quad quad = bounds[at];
#pragma unroll
      for (int k = 0; k < 4; ++k) maxima.at[k] = max(maxima.at[k], quad.at[k]);
    }
    const u32 least = floor();
    MeritRange range = {~0u, 0};
    int reaching = 0;
#pragma unroll
    for (u32 bound : maxima.at)
      if (bound >= least) range = {min(range.low, bound), max(range.high, bound)}, ++reaching;
    shared().maxima[threadIdx.x] = maxima;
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
#pragma unroll 4
    for (int at = first + threadIdx.x; at < end; at += THREADS) {
      const Quad quad = bounds[at];
#pragma unroll
      for (int k = 0; k < 4; ++k)
        if (quad.at[k] >= cut)
          if (const int place = atomicAdd(&shared().picked, 1); place < SLOTS) shared().picks[place] = 4 * at + k;
    }
    __syncthreads();
    const int count = shared().picked;
    clear_picks();
    return count;
  }

  DEVICE void score_picks(int count, double least_merit) {
    const u32 group_rows = args.group_rows;
    for (u32 done = 0; done < count * group_rows; done += THREADS) {
      const u32 at = done + threadIdx.x, group = shared().picks[min(at / group_rows, count - 1u)];
      const i64 row = args.first_row + i64(group) * group_rows + at % group_rows;
      const bool is_wanted = at < count * group_rows && row < args.rows && bounds->at[group] >= floor();
      const StoredRow stored(args.merits, row, is_wanted ? args.rows : 0);
      double merit = 0;
      if (is_wanted) merit = exact_product(args.codes + row * args.blocks * BITS, x, args.blocks / 4);
      merit = merit * stored.factor(args.merits) + terms.exact_weight * stored.term(args.merits);
      best.offer({merit, row}, stored.is_allowed && merit >= least_merit);
    }
  }

  // Returns whether the list is then the best.
  DEVICE bool try_groups(i64 wanted) {
    const u32 cut = cut_for(wanted);
    const double least_merit = cut == floor() ? -INF : merit_at(cut);
    const int quads = args.groups / 4;
    for (int first = 0, span = quads; first < quads;) {
      const int count = pick(first, min(first + span, quads), max(cut, floor()));
      if (count > SLOTS) span = THREADS;
      else score_picks(count, least_merit), first += span;
    }
    best.keep_best();
    return best.last.merit >= least_merit;
  }

  DEVICE void take_first_rows() {
    const i64 end = min(args.rows, args.first_row + args.groups * args.group_rows);
    for (i64 top = args.first_row; top < end && best.count < best.k; top += THREADS)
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

extern "C" __global__ void __launch_bounds__(THREADS, 2) refine_groups(const __grid_constant__ RefineGroupsArgs args) {
  const i64 query = blockIdx.x, width = 8 * args.blocks;
  Codewords().share();
  shared().picker.reset();
  if (threadIdx.x == 0) shared().picked = 0;
  pdl_wait();
  const double* x = args.rotated + query * width;
  if (width <= STAGED_WIDTH) {
    for (int at = threadIdx.x; at < width; at += THREADS) shared().query[at] = x[at];
    x = shared().query;
  }
  const Quad* bounds = reinterpret_cast<const Quad*>(args.bounds + query * args.groups);
  Refinement refinement = {args, args.terms[query], x, bounds};
  Candidate* carried = args.carried + query * args.k;
  for (i64 wanted = args.k + args.k / 8 + 4;; wanted *= 4) {
    refinement.best.restore(args.first_row ? carried : nullptr);
    if (refinement.terms.is_flat) refinement.take_first_rows();
    if (refinement.terms.is_flat || refinement.try_groups(wanted)) break;
  }
  const bool is_last = args.first_row + args.groups * args.group_rows >= args.rows;
  for (int at = threadIdx.x; at < args.k; at += THREADS) {
    const Candidate own = at < refinement.best.count ? shared().list[at] : Candidate{-INF, -1};
    if (is_last) refinement.write(query * args.k + at, own);
    else carried[at] = own;
  }
}
