// The seeded rotation of docs/lattice-design.md. A warp holds a segment of 1,024 numbers, and a lane's number k is at
// 256 (k / 8) + 8 lane + k % 8, so each run of 8 is one block of the code.
#include "_core/kernels/groups.cuh"
#include "_core/kernels/rng.cuh"
#include "_core/kernels/rows.cuh"

constexpr int SEGMENT = 1024;

struct RotationTask {
  i64 features;
  i64 width;  // padded to a multiple of 64
  i64 seed;
  i64 mixes;  // if not, it only pads
};

template <class Real>
struct Segment {
  Real at[32];

  static DEVICE int place(int run) { return 256 * run + 8 * lane(); }

  template <class Number>
  DEVICE void read(const Row<Number>& row, i64 first) {
    Eight<Number> eights[4];
    if (row.is_plain(0, 0) && row.length % 8 == 0) {
#pragma unroll
      for (int run = 0; run < 4; ++run)
        eights[run] = first + place(run) < row.length ? row.read(first + place(run), true) : Eight<Number>{};
    } else {
#pragma unroll
      for (int run = 0; run < 4; ++run) eights[run] = row.read(first + place(run), false);
    }
#pragma unroll
    for (int k = 0; k < 32; ++k) at[k] = eights[k / 8][k % 8];
  }

  DEVICE void flip_signs(const RotationTask& rotation, i64 first) {
    const u64 own = word(mixed(rotation.seed), first / 64 + lane() / 8 + lane() % 4 * 4) >> lane() / 4 % 2 * 32;
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const u32 signs = __shfl_sync(ALL_LANES, u32(own), (lane() & 28) + run) >> lane() % 4 * 8;
#pragma unroll
      for (int k = 0; k < 8; ++k) at[8 * run + k] = signs >> k & 1 ? -at[8 * run + k] : at[8 * run + k];
    }
  }

  DEVICE void butterfly(int low, int high) {
    const Real sum = at[low] + at[high], difference = at[low] - at[high];
    at[low] = sum, at[high] = difference;
  }

  // A short last segment is several transforms, one for each bit of its length.
  DEVICE void transform(const RotationTask& rotation, i64 first) {
    const int length = min(rotation.width - first, i64(SEGMENT));
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      if (256 * run >= length) break;
      const int levels = 31 - __clz((place(run) | 63) ^ length);
      const Real scale = Real(levels % 2 ? 0.70710678118654752 : 1) * __int_as_float(127 - levels / 2 << 23);
#pragma unroll
      for (int k = 0; k < 8; ++k) at[8 * run + k] *= scale;
#pragma unroll
      for (int k = 0; k < 24; ++k)
        if (!(k % 8 >> k / 8 & 1)) butterfly(8 * run + k % 8, 8 * run + k % 8 + (1 << k / 8));
#pragma unroll
      for (int level = 3; level < 8; ++level) {
        const Real sign = lane() >> level - 3 & 1 ? -1 : 1;
#pragma unroll
        for (int k = 8 * run; k < 8 * run + 8; ++k) {
          const Real partner = __shfl_xor_sync(ALL_LANES, at[k], 1 << level - 3);
          if (level < 6 || level < levels) at[k] = sign * at[k] + partner;
        }
      }
    }
    if (length < 512) return;
#pragma unroll
    for (int k = 0; k < 8; ++k) butterfly(k, k + 8);
    if (length < 1024) return;
#pragma unroll
    for (int k = 0; k < 8; ++k) butterfly(k + 16, k + 24), butterfly(k, k + 16), butterfly(k + 8, k + 24);
  }

  DEVICE void rotate(const RotationTask& rotation, i64 first) {
    if (rotation.mixes) flip_signs(rotation, first), transform(rotation, first);
  }

  DEVICE void rotate_back(const RotationTask& rotation, i64 first) {
    if (rotation.mixes) transform(rotation, first), flip_signs(rotation, first);
  }
};
