// The beam search of reference.py, a warp to a block. A lane keeps 8 codewords, and measures them against every
// survivor. All the numbers are integers under 2^24, so every device finds the same codes.
#include "_core/_cuda/groups.cuh"
#include "_core/_cuda/rows.cuh"

constexpr int BEAM = 8;
constexpr u32 INDEX_MASK = 0xfff;

using Point = Run<float, 8>;

__device__ const Point CENTRED_WORDS[256] = {CENTRED};

struct Survivor {
  Point residual;
  u32 path;  // its codes, the coarsest highest
};

DEVICE float dot(const Point& a, const Point& b) {
  float sum = 0;
#pragma unroll
  for (int k = 0; k < 8; ++k) sum += a.at[k] * b.at[k];
  return sum;
}

// Lane k gets the key of the kth best child: its squared distance, and in the lowest bits its parent and code.
DEVICE u32 best_children(const Survivor* parents, int count, int wanted, const Point (&own)[8], float step) {
  u32 keys[BEAM][8];
#pragma unroll
  for (int parent = 0; parent < BEAM; ++parent) {
#pragma unroll
    for (int k = 0; k < 8; ++k) keys[parent][k] = 0x7fffffff;
    if (parent >= count) continue;
    const Point residual = parents[parent].residual;
    const float length = dot(residual, residual);
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const float distance = length + step * (step * dot(own[k], own[k]) - 2 * dot(residual, own[k]));
      keys[parent][k] = __float_as_int(distance) & ~INDEX_MASK | parent << 8 | 32 * k + lane();
    }
  }
  u32 floor = 0, found = 0;
  for (int rank = 0; rank < wanted; ++rank) {
    u32 least = ~0u;  // Keys under the floor wrap around, to far above the others.
#pragma unroll
    for (int k = 0; k < 8 * BEAM; ++k) least = min(least, keys[k / 8][k % 8] - floor);
    floor += __reduce_min_sync(ALL_LANES, least) + 1;
    if (lane() == rank) found = floor - 1;
  }
  return found;
}

struct BeamSearch {
  Survivor* survivors = reinterpret_cast<Survivor*>(shared_memory()) + threadIdx.x / 32 * BEAM;
  Point own[8];

  DEVICE BeamSearch() {
#pragma unroll
    for (int k = 0; k < 8; ++k) own[k] = CENTRED_WORDS[32 * k + lane()];
  }

  // The first lane gets the best.
  DEVICE Survivor operator()(const Point& target, int bits) const {
    Survivor child = {target, 0};
#pragma unroll 1
    for (int level = bits - 1, count = 1; level >= 0; --level, count = BEAM) {
      __syncwarp();
      if (lane() < BEAM) survivors[lane()] = child;
      __syncwarp();
      const u32 key = best_children(survivors, count, level ? BEAM : 1, own, 1 << level);
      const Point codeword = CENTRED_WORDS[key % 256];
      child = survivors[key / 256 % BEAM];
      child.path = child.path << 8 | key % 256;
#pragma unroll
      for (int k = 0; k < 8; ++k) child.residual.at[k] -= (1 << level) * codeword.at[k];
    }
    return child;
  }
};
