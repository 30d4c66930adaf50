// The search of _rounding.py. Each lane rounds a block of its own, and the warp shares the work for those that miss.
#include "lattice/_cuda/beam.cuh"

struct alignas(16) Root {
  i64 packed;
  i64 doubled;  // its coordinates, as signed bytes
};

__device__ const Root E8_ROOTS[256] = {ROOTS};
__device__ const i64 PACKED_WORDS[256] = {PACKED};

// The nearest of the points that are integers plus `offset`, with an even sum. Returns the squared distance.
DEVICE float nearest_in_coset(const Point& target, float offset, Point& point) {
  float sum = 0, worst = -1, distance = 0;
  int worst_at = 0;
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    sum += point.at[k] = rintf(target.at[k] - offset) + offset;
    const float error = fabsf(target.at[k] - point.at[k]);
    if (error > worst) worst = error, worst_at = k;
  }
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    if (int(sum) & 1 && k == worst_at) point.at[k] += target.at[k] > point.at[k] ? 1 : -1;
    distance = fmaf(target.at[k] - point.at[k], target.at[k] - point.at[k], distance);
  }
  return distance;
}

// Its coordinates in the basis of _geometry.py, a byte each.
DEVICE i64 packed_of(const Point& point) {
  const auto clamped = [](float z) { return i64(int(fminf(fmaxf(z, -LARGEST), LARGEST))); };
  i64 packed = clamped(2 * point.at[7]);
  float tail = 0;
#pragma unroll
  for (int k = 6; k >= 0; --k) tail += point.at[k] - point.at[7], packed = 256 * packed + clamped(k ? tail : tail / 2);
  return packed;
}

struct Rounding {
  i64* const words = reinterpret_cast<i64*>(shared_memory() + blockDim.x / 32 * BEAM * sizeof(Survivor));

  // The whole block makes it.
  DEVICE Rounding() {
    for (int code = threadIdx.x; code < 256; code += blockDim.x) words[code] = PACKED_WORDS[code];
    __syncthreads();
  }

  // Says whether the codes that it puts in `path`, the finest lowest, add up to the point.
  DEVICE bool read_off(i64 packed, u32& path) const {
    constexpr u64 BIAS = 0x8080808080808080;
    u64 rest = packed + BIAS;
    path = 0;
#pragma unroll
    for (int level = 0; level < BITS; ++level) {
      const u32 ones = 0x01010101 << level;
      const u32 code = __dp4a(u32(rest) & ones, 0x08040201u, __dp4a(u32(rest >> 32) & ones, 0x80402010u, 0u)) >> level;
      rest -= u64(words[code]) << level, path |= code << 8 * level;
    }
    return rest == BIAS;
  }

  // Returns the root to the nearest neighbour that has codes, or -1. `errors` are signed bytes.
  DEVICE int best_root(i64 packed, u64 errors) const {
    u32 best = 0, path;
#pragma unroll
    for (int at = 0; at < 256; at += 32) {
      const Root root = E8_ROOTS[at + lane()];
      const int gain = __dp4a(int(errors), int(root.doubled), __dp4a(int(errors >> 32), int(root.doubled >> 32), 4096));
      if (read_off(packed + root.packed, path)) best = max(best, u32(gain) << 8 | at + lane());
    }
    best = __reduce_max_sync(ALL_LANES, best);
    return best ? int(best & 255) : -1;
  }

  // The whole warp calls this, with blocks in units of their scale.
  DEVICE u32 operator()(const Point& block, bool wanted) const {
    constexpr float centre[8] = {CENTRE}, shift[8] = {SHIFT};
    Point target, point, other;
#pragma unroll
    for (int k = 0; k < 8; ++k) target.at[k] = (block.at[k] + centre[k]) / FINENESS;
    if (nearest_in_coset(target, 0, point) > nearest_in_coset(target, 0.5f, other)) point = other;
    u64 errors = 0;
#pragma unroll
    for (int k = 0; k < 8; ++k) errors |= u64(int(rintf(127 * (target.at[k] - point.at[k]))) & 255) << 8 * k;

    i64 packed = packed_of(point);
    u32 path;
    for (u32 left = __ballot_sync(ALL_LANES, wanted && !read_off(packed, path)); left; left &= left - 1) {
      const int owner = __ffs(left) - 1;
      const int root = best_root(__shfl_sync(ALL_LANES, packed, owner), __shfl_sync(ALL_LANES, errors, owner));
      if (lane() == owner && root >= 0) packed += E8_ROOTS[root].packed;
    }
    for (u32 left = __ballot_sync(ALL_LANES, !read_off(packed, path) && wanted); left; left &= left - 1) {
      const int owner = __ffs(left) - 1;
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const float steps = rintf(RESOLUTION * __shfl_sync(ALL_LANES, block.at[k], owner));
        target.at[k] = fminf(fmaxf(steps, -REACH), REACH) + shift[k];
      }
      const u32 found = __shfl_sync(ALL_LANES, BeamSearch()(target, BITS).path, 0);
      if (lane() == owner) path = found;
    }
    return path;
  }
};
