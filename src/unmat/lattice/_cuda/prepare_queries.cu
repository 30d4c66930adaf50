// A warp takes a query about the centre, rotates it in doubles and rounds it. _scoring.py has the same steps.
// Those that fill up the last tiles, and those that are not finite, become zeros.
#include "lattice/_cuda/queries.cuh"
#include "lattice/_cuda/rotation.cuh"
#include "_runtime/ptx/pdl.cuh"

using Element = ELEMENT;

struct PrepareQueriesArgs {
  QueriesArgs target;
  RotationArgs rotation;
  Element* x;
  double* centre;  // of an index, or null
  double* rotated;  // [queries of all tiles, width]
  double* dealt;  // the same, between an index's two rotations
  i64 x_stride;
  i64 metric;
  i64 are_integers;  // and small enough to be their own digits
};

// The query is x times the first, less the centre times the second.
struct Shares { double of_x, of_centre; };

DEVICE Shares shares_of(const PrepareQueriesArgs& args, const Row<Element>& x) {
  if (args.metric == SQEUCLIDEAN) return {1, 1};
  if (args.metric == DOT && !args.centre) return {1, 0};
  double square = 0, along = 0;
#pragma unroll 4
  for (i64 at = lane(); at < x.length; at += 32) {
    const double value = widened(x.start[at]);
    square += value * value, along += args.centre ? value * args.centre[at] : 0;
  }
  square = Warp().sum(square);
  const double factor = args.metric == COSINE && square != 0 ? 1 / sqrt(square) : 1;
  return {factor, Warp().sum(along) * factor};
}

DEVICE void stir(const PrepareQueriesArgs& args, const Row<Element>& x, Shares shares, double* dealt) {
  const u32 runs = args.rotation.width / 64;
  for (u32 start = 0; start < args.rotation.width; start += SEGMENT) {
    Segment<double> segment(x, start, 1);
    const Segment<double> centre(Row<double>{args.centre, x.length}, start, 1);
#pragma unroll
    for (int k = 0; k < 32; ++k) {
      double& value = segment.blocks[k / 8][k % 8];
      value = value * shares.of_x - centre.blocks[k / 8][k % 8] * shares.of_centre;
    }
    segment.mix<false>(args.rotation, start);
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const u32 place = start + RUN * run + 8 * lane();
      if (place >= args.rotation.width) continue;
      u32 round = place / runs, hand = place - round * runs;
#pragma unroll
      for (double value : segment.blocks[run]) {
        dealt[64 * hand + round] = value;
        if (++hand == runs) hand = 0, ++round;
      }
    }
  }
  __syncwarp();
}

struct Sizes { double largest = 0, square = 0; };

DEVICE Sizes rotate(const PrepareQueriesArgs& args, const Row<Element>& x, Shares shares, double* dealt,
                    double* rotated) {
  Sizes sizes;
  for (i64 start = 0; start < args.rotation.width; start += SEGMENT) {
    Segment<double> segment =
        args.centre ? Segment<double>(Row<double>{dealt, args.rotation.width}, start, 1) : Segment<double>(x, start, 1);
#pragma unroll
    for (int k = 0; k < 32; ++k) segment.blocks[k / 8][k % 8] *= args.centre ? 1 : shares.of_x;
    if (args.rotation.mixes) segment.mix<false>(args.rotation, start);
#pragma unroll
    for (int run = 0; run < 4; ++run)
      if (const i64 place = start + RUN * run + 8 * lane(); place < args.rotation.width) {
        Row<double>{rotated, args.rotation.width}.write<8>(place, segment.blocks[run], true);
#pragma unroll
        for (double value : segment.blocks[run])
          sizes.largest = greater(sizes.largest, value == value ? fabs(value) : INF), sizes.square += value * value;
      }
  }
  return {Warp().greatest(sizes.largest), Warp().sum(sizes.square)};
}

// Each lane reads back what it wrote. Returns the offset.
DEVICE i64 write_digits(const PrepareQueriesArgs& args, i64 query, const double* rotated, double factor) {
  StepDigits* steps = args.target.digits + query / TILE_QUERIES * args.target.steps;
  i64 offset = 0;
  for (u32 block = lane(); block < STEP_BLOCKS * args.target.steps; block += 32) {
    u32 words[2][2] = {};
    if (8 * block < args.rotation.width && factor != 0) {
      const Run<double, 8> values = reinterpret_cast<const Run<double, 8>*>(rotated)[block];
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const int whole = rint(values.at[k] * factor);
        words[0][k / 4] |= u32(whole & 255) << k % 4 * 8, words[1][k / 4] |= u32(whole + 128 >> 8 & 255) << k % 4 * 8;
        offset += whole * offset_of(k);
      }
    }
#pragma unroll
    for (int digit = 0; digit < 2; ++digit) {
      const int reader = 4 * (query % TILE_QUERIES * 2 + digit) + block / 4 % 4;
      steps[block / STEP_BLOCKS].of[block / 2 % 2][reader].at[block % 2] = {words[digit][0], words[digit][1]};
    }
  }
  return Warp().sum(offset);
}

extern "C" __global__ void __launch_bounds__(32) prepare_queries(const __grid_constant__ PrepareQueriesArgs args) {
  pdl_launch_dependents();
  const i64 query = blockIdx.x;
  const Row<Element> x = {args.x + query * args.x_stride, query < args.target.queries ? args.rotation.features : 0};
  double *rotated = args.rotated + query * args.rotation.width, *dealt = args.dealt + query * args.rotation.width;
  const Shares shares = shares_of(args, x);
  if (args.centre) stir(args, x, shares, dealt);
  const Sizes sizes = rotate(args, x, shares, dealt, rotated);
  const bool is_finite = sizes.largest < INF && fabs(shares.of_centre) < INF;
  const double weight = is_finite ? shares.of_centre : 0;
  // Where only the weight is left, a small step keeps the bounds' allowance for rounding small too.
  const double least = greater(fabs(weight) * 0x1p-70, 0x1p-1000);
  const double step = args.are_integers || !is_finite ? 1 : greater(sizes.largest / LARGEST_DIGITS, least);
  const i64 offset = write_digits(args, query, rotated, is_finite ? 1 / step : 0);
  if (lane() > 0) return;
  const double unit = 1024 * step, share = weight / unit;
  const bool is_in_range = share == 0 || fabs(share) > 0x1p-120;
  args.target.terms[query] = {
      offset, float(share), is_in_range ? 0x1p-140f : float(INF), unit, weight, is_finite ? sizes.square : INF - INF,
      !is_finite || (sizes.largest == 0 && weight == 0)};
}
