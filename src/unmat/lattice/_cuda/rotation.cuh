// The seeded rotation of docs/lattice-design.md. A segment of 1,024 coordinates is four runs of 256. A warp mixes a
// run, of which each lane holds one block of the code, and then the four runs are mixed with each other.
// A short last segment is several transforms, one for each bit of its length.
#include "_core/_cuda/groups.cuh"
#include "_core/_cuda/rng.cuh"
#include "_core/_cuda/rows.cuh"

constexpr int RUN = 256, SEGMENT = 1024;

struct RotationArgs {
  i64 features;
  i64 width;  // padded to a multiple of 64
  i64 seed;
  i64 mixes;  // if not, it only pads
};

template <class Number>
DEVICE Eight<Number> read_block(const Row<Number>& row, i64 place) {
  if (row.is_plain(place, 8)) return row.read(place, true);
  return place < row.length ? row.read(place, false) : Eight<Number>{};
}

// Of the segment in which a place lies.
DEVICE int segment_length(const RotationArgs& rotation, i64 place) {
  return min(rotation.width - (place & -SEGMENT), i64(SEGMENT));
}

template <class Real>
DEVICE void butterfly(Real& low, Real& high) {
  const Real difference = low - high;
  low += high, high = difference;
}

template <class Real>
DEVICE void flip_signs(Real (&block)[8], const RotationArgs& rotation, i64 place) {
  const u32 signs = word(mixed(rotation.seed), place >> 6) >> lane() % 8 * 8;
#pragma unroll
  for (int k = 0; k < 8; ++k) block[k] = signs >> k & 1 ? -block[k] : block[k];
}

DEVICE int transform_levels(const RotationArgs& rotation, i64 place) {
  return 31 - __clz((int(place) & SEGMENT - 1 | 63) ^ segment_length(rotation, place));
}

// That of a whole transform, over 2^HEADROOM.
template <int HEADROOM, class Real>
DEVICE Real transform_scale(int levels) {
  return Real(levels % 2 ? 0.70710678118654752 : 1) * __int_as_float(127 - HEADROOM - levels / 2 << 23);
}

// The first level. Its fused operations are spelt out, so that all kernels round alike.
template <class Real>
DEVICE void scaled_butterfly(Real& low, Real& high, Real scale) {
  const Real scaled = high * scale;
  high = fma(low, scale, -scaled), low = fma(low, scale, scaled);
}

template <int HEADROOM = 0, class Real>
DEVICE void mix_run(Real (&block)[8], const RotationArgs& rotation, i64 place) {
  const int levels = transform_levels(rotation, place);
#pragma unroll
  for (int k = 0; k < 8; k += 2) scaled_butterfly(block[k], block[k + 1], transform_scale<HEADROOM, Real>(levels));
#pragma unroll
  for (int k = 8; k < 24; ++k)
    if (!(k % 8 >> k / 8 & 1)) butterfly(block[k % 8], block[k % 8 + (1 << k / 8)]);
#pragma unroll
  for (int level = 3; level < 8; ++level) {
    const Real sign = lane() >> level - 3 & 1 ? -1 : 1;
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const Real partner = __shfl_xor_sync(ALL_LANES, block[k], 1 << level - 3);
      if (level < 6 || level < levels) block[k] = sign * block[k] + partner;
    }
  }
}

// Takes the numbers at one place of each run.
template <class Real>
DEVICE void mix_across_runs(Real& a, Real& b, Real& c, Real& d, int length) {
  if (length >= 2 * RUN) butterfly(a, b);
  if (length == SEGMENT) butterfly(c, d), butterfly(a, c), butterfly(b, d);
}

// A segment that one warp rotates by itself.
template <class Real>
struct Segment {
  Real blocks[4][8];

  template <class Number>
  DEVICE Segment(const Row<Number>& row, i64 start, float factor) {
    Eight<Number> stored[4];
#pragma unroll
    for (int run = 0; run < 4; ++run) stored[run] = read_block(row, start + RUN * run + 8 * lane());
#pragma unroll
    for (int k = 0; k < 32; ++k) blocks[k / 8][k % 8] = stored[k / 8][k % 8] * factor;
  }

  template <bool SIGNS_LAST>
  DEVICE void mix(const RotationArgs& rotation, i64 start) {
    const i64 first = start + 8 * lane();
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      if (!SIGNS_LAST) flip_signs(blocks[run], rotation, first + RUN * run);
      mix_run(blocks[run], rotation, first + RUN * run);
    }
#pragma unroll
    for (int k = 0; k < 8; ++k)
      mix_across_runs(blocks[0][k], blocks[1][k], blocks[2][k], blocks[3][k], segment_length(rotation, first));
#pragma unroll
    for (int run = 0; run < 4; ++run)
      if (SIGNS_LAST) flip_signs(blocks[run], rotation, first + RUN * run);
  }
};
