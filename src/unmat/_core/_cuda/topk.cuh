// One block picks the k best of many numbers, exactly and without sorting. Ties go to the lower index, and
// the picks come out in ascending order. The numbers are given as merits: integers, the greater the better.
// A large block is bound by the instructions that all its warps run, so each step leaves what it can to one warp.
#include "_core/_cuda/groups.cuh"

constexpr u32 NO_MERIT = 0, NAN_MERIT = 1;  // what may not be picked, and what is picked last

DEVICE u32 merit_of(float x) {
  const int bits = __float_as_int(x + 0.0f);  // which makes -0 into +0
  return x != x ? NAN_MERIT : u32(bits) ^ (u32(bits >> 31) | 1u << 31);
}

// Merits come in fours, the last of which are filled up with NO_MERIT.
struct alignas(16) Quad { u32 at[4]; };

struct MeritRange { u32 low, high; };

// Takes every merit above the threshold, and the first `ties` that equal it.
struct Cut {
  u32 threshold;
  int ties;
  DEVICE u32 least_taken() const { return threshold + (ties == 0); }
};

DEVICE u32 sum_of_earlier_lanes(u32 x) {
  u32 sum = x;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 other = __shfl_up_sync(ALL_LANES, sum, distance);
    if (lane() >= distance) sum += other;
  }
  return sum - x;
}

// It lives in shared memory, and all the BLOCK_SIZE threads call each method.
template <int BLOCK_SIZE>
struct alignas(16) Picker {
  static constexpr int BIN_BITS = 11, BINS = 1 << BIN_BITS, OWN_BINS = BINS / BLOCK_SIZE;
  static constexpr int WARPS = BLOCK_SIZE / 32;
  struct alignas(OWN_BINS < 4 ? 4 * OWN_BINS : 16) OwnBins { u32 at[OWN_BINS]; };

  u32 histogram[BINS + 1];  // 0 between calls, but for the last, which takes what is out of range
  int bin, above, inside;
  u32 partial[32], lows[32], highs[32];

  // The first thread has the highest.
  DEVICE OwnBins& own_bins() { return reinterpret_cast<OwnBins*>(histogram)[BLOCK_SIZE - 1 - threadIdx.x]; }

  // A barrier must follow.
  DEVICE void reset() { own_bins() = OwnBins(); }

  // Returns the range that covers every thread's. It is also a barrier.
  DEVICE MeritRange united(MeritRange own) {
    const u32 low = __reduce_min_sync(ALL_LANES, own.low), high = __reduce_max_sync(ALL_LANES, own.high);
    if (lane() == 0) lows[threadIdx.x / 32] = low, highs[threadIdx.x / 32] = high;
    __syncthreads();
    return {__reduce_min_sync(ALL_LANES, lows[lane() % WARPS]), __reduce_max_sync(ALL_LANES, highs[lane() % WARPS])};
  }

  // Returns the sum over the earlier warps of what each passes. Another barrier must come before the next call.
  DEVICE u32 sum_of_earlier_warps(u32 x) {
    if (lane() == 0) partial[threadIdx.x / 32] = x;
    __syncthreads();
    return __reduce_add_sync(ALL_LANES, lane() < threadIdx.x / 32 ? partial[lane()] : 0);
  }

  // Finds the bin of the `wanted`-th best, when `taken` are above the histogram's range, and clears the histogram.
  DEVICE void find_bin(int taken, int wanted) {
    const OwnBins bins = own_bins();
    reset();
    u32 own = 0;
#pragma unroll
    for (int k = 0; k < OWN_BINS; ++k) own += bins.at[k];
    const int in_warp = __reduce_add_sync(ALL_LANES, own);
    int before = taken + sum_of_earlier_warps(in_warp);
    if (before < wanted && wanted <= before + in_warp) {
      before += sum_of_earlier_lanes(own);
#pragma unroll
      for (int k = OWN_BINS - 1; k >= 0; before += bins.at[k--]) {
        if (before >= wanted || wanted > before + int(bins.at[k])) continue;
        bin = (BLOCK_SIZE - 1 - threadIdx.x) * OWN_BINS + k;
        above = before;
        inside = bins.at[k];
      }
    }
    __syncthreads();
  }

  // Finds a cut that takes from `wanted` to `wanted + slack` merits. None is above the range, and at least
  // `wanted` are in it. Each pass narrows it 2,048-fold, so three are the most, however close the merits are.
  DEVICE Cut find_cut(const Quad* merits, int quads, MeritRange range, int wanted, int slack) {
    u32 low = range.low, span = range.high - range.low;
    for (int taken = 0;;) {
      const int shift = max(0, 32 - __clz(span) - BIN_BITS);
#pragma unroll 1
      for (int at = threadIdx.x; at < quads; at += BLOCK_SIZE) {
        const Quad quad = merits[at];
#pragma unroll
        for (u32 merit : quad.at) atomicAdd(&histogram[merit - low <= span ? merit - low >> shift : BINS], 1u);
      }
      __syncthreads();
      find_bin(taken, wanted);
      const u32 skipped = u32(bin) << shift;
      low += skipped;
      span = min(span - skipped, (1u << shift) - 1);
      taken = above;
      if (taken + inside - wanted <= slack) return {low - 1, 0};
      if (shift == 0) return {low, wanted - taken};
    }
  }

  // Lists the indices that the cut takes, and returns how many. Ends with a barrier.
  DEVICE int collect(const Quad* merits, int quads, Cut cut, u32* picks) {
    int listed = 0, ties = cut.ties;
    for (int done = 0; done < quads;) {
      // Each thread takes consecutive quads. An odd number of them keeps a warp's reads in different banks.
      const int each = min(7, (quads - done + BLOCK_SIZE - 1) / BLOCK_SIZE | 1), first = done + threadIdx.x * each;
      u32 over = 0, level = 0;
#pragma unroll 1
      for (int at = min(first + each, quads) - 1; at >= first; --at) {
        const Quad quad = merits[at];
        over <<= 4, level <<= 4;
#pragma unroll
        for (int k = 0; k < 4; ++k) over |= quad.at[k] > cut.threshold ? 1 << k : 0;
        if (!ties) continue;
#pragma unroll
        for (int k = 0; k < 4; ++k) level |= quad.at[k] == cut.threshold ? 1 << k : 0;
      }
      const u32 counts = __popc(level) << 16 | __popc(over), in_warp = __reduce_add_sync(ALL_LANES, counts);
      u32 before = sum_of_earlier_warps(in_warp);
      const u32 total = __reduce_add_sync(ALL_LANES, lane() < WARPS ? partial[lane()] : 0);
      if (in_warp) {
        before += sum_of_earlier_lanes(counts);
        const int ties_before = min(int(before >> 16), ties);
#pragma unroll 1
        for (int left = ties - ties_before; left > 0 && level; --left, level &= level - 1) over |= level & -level;
#pragma unroll 1
        for (u32* pick = picks + listed + (before & 0xffff) + ties_before; over; over &= over - 1)
          *pick++ = 4 * first + __ffs(over) - 1;
      }
      const int ties_here = min(int(total >> 16), ties);
      listed += (total & 0xffff) + ties_here, ties -= ties_here;
      done += each * BLOCK_SIZE;
      __syncthreads();
    }
    return listed;
  }
};
