// A thread block takes a query about the centre, rotates it in doubles and rounds it. _scoring.py has the same steps.
// Those that fill up the last tiles, and those that are not finite, become zeros.
// A search waits for this, and its time is that of fetching its instructions, so nothing is unrolled.
#include "_runtime/ptx/pdl.cuh"
#include "lattice/_cuda/queries.cuh"
#include "lattice/_cuda/rotation.cuh"

using Element = ELEMENT;
constexpr int THREADS = 512, SHARED_BYTES = GROUP_BYTES + 8 * SEGMENT;

struct PrepareQueriesArgs {
  QueriesArgs target;
  RotationArgs rotation;
  const Element* x;
  const double* centre;  // of an index, or null
  double* rotated;  // [queries of all tiles, width]
  double* dealt;  // the same, between an index's two rotations
  i64 x_stride;
  i64 metric;
  i64 are_integers;  // and small enough to be their own digits
};

struct Query {
  const PrepareQueriesArgs& args;
  const i64 number = blockIdx.x;
  const u32 features = number < args.target.queries ? args.rotation.features : 0, width = args.rotation.width;
  double *const rotated = args.rotated + number * width, *const dealt = args.dealt + number * width;
  double factor = 1, weight = args.metric == SQEUCLIDEAN;  // It is x times the first, less the centre times the second.
  Block block;

  DEVICE double given(u32 at) const { return widened(args.x[number * args.x_stride + at]); }
  DEVICE double centre(u32 at) const { return args.centre ? args.centre[at] : 0; }

  DEVICE void find_shares() {
    double square = 0, along = 0;
#pragma unroll 1
    for (u32 at = threadIdx.x; at < features; at += THREADS)
      square += given(at) * given(at), along += given(at) * centre(at);
    if (args.metric == COSINE) square = block.sum(square), factor = square != 0 ? 1 / sqrt(square) : 1;
    weight = block.sum(along) * factor;
  }

  DEVICE void mix(double* values, u32 start) const {
    const u32 length = segment_length(args.rotation, start);
#pragma unroll 1
    for (u32 gap = 1; gap < length; gap *= 2) {
      const u32 low = threadIdx.x + (threadIdx.x & -gap);
      if (low < length && gap >> transform_levels(args.rotation, low + start) == 0)
        butterfly(values[low], values[low + gap]);
      __syncthreads();
    }
  }

  DEVICE void rotate(bool is_first, bool is_last) const {
    double* values = reinterpret_cast<double*>(shared_memory() + GROUP_BYTES);
#pragma unroll 1
    for (u32 start = 0; start < width; start += SEGMENT) {
      const u32 end = min(width, start + SEGMENT), runs = width / 64;
#pragma unroll 1
      for (u32 at = start + threadIdx.x; at < end; at += THREADS) {
        const double value = !is_first ? dealt[at] : at < features ? given(at) * factor - centre(at) * weight : 0;
        const double scale = transform_scale<0, double>(transform_levels(args.rotation, at));
        const bool is_negated = word(mixed(args.rotation.seed), at >> 6) >> at % 64 & 1;
        values[at - start] = !args.rotation.mixes ? value : value * (is_negated ? -scale : scale);
      }
      __syncthreads();
      if (args.rotation.mixes) mix(values, start);
#pragma unroll 1
      for (u32 at = start + threadIdx.x; at < end; at += THREADS)
        (is_last ? rotated[at] : dealt[at % runs * 64 + at / runs]) = values[at - start];
      __syncthreads();
    }
  }

  // Returns the offset.
  DEVICE i64 write_digits(double per_step) {
    StepDigits* steps = args.target.digits + number / TILE_QUERIES * args.target.steps;
    double offset = 0;
#pragma unroll 1
    for (u32 at = threadIdx.x; at < 8 * STEP_BLOCKS * args.target.steps; at += THREADS) {
      const int whole = at < width && per_step != 0 ? rint(rotated[at] * per_step) : 0;
      Pair* readers = steps[at / (8 * STEP_BLOCKS)].of[at / 16 % 2] + number % TILE_QUERIES * 8 + at / 32 % 4;
      reinterpret_cast<u8*>(readers)[at % 16] = whole, reinterpret_cast<u8*>(readers + 4)[at % 16] = whole + 128 >> 8;
      offset += whole * lane_offset();
    }
    return block.sum(offset);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) prepare_queries(const __grid_constant__ PrepareQueriesArgs args) {
  pdl_launch_dependents();
  Query query = {args};
  if (args.metric == COSINE || (args.metric == DOT && args.centre)) query.find_shares();
#pragma unroll 1
  for (int round = 0, last = args.centre != nullptr; round <= last; ++round) query.rotate(round == 0, round == last);

  double largest = 0, square = 0;
#pragma unroll 1
  for (u32 at = threadIdx.x; at < query.width; at += THREADS) {
    const double value = query.rotated[at];
    largest = greater(largest, value == value ? fabs(value) : INF), square += value * value;
  }
  largest = query.block.greatest(largest), square = query.block.sum(square);
  const bool is_finite = largest < INF && fabs(query.weight) < INF;
  const double weight = is_finite ? query.weight : 0;
  // Where only the weight is left, a small step keeps the bounds' allowance for rounding small too.
  const double least = greater(fabs(weight) * 0x1p-70, 0x1p-1000);
  const double step = args.are_integers || !is_finite ? 1 : greater(largest * (1.0 / LARGEST_DIGITS), least);
  const double per_step = 1 / step, share = weight * per_step / 1024;
  const i64 offset = query.write_digits(is_finite ? per_step : 0);
  const bool is_in_range = share == 0 || fabs(share) > 0x1p-120;
  if (threadIdx.x == 0)
    args.target.terms[query.number] = {offset, float(share), is_in_range ? 0x1p-140f : float(INF), 1024 * step, weight,
                                       is_finite ? square : INF - INF, !is_finite || (largest == 0 && weight == 0)};
}
