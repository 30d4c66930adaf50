// A HierarchicalQuantizer's code for one block: an index into the codebook for each level, and its count of retries.
#include "_core/_cuda/rows.cuh"

using Codeword = Run<COORDINATE, DIMENSION>;  // in halves, for E8

constexpr int DENOMINATOR = DIMENSION == 8 ? 2 : 1;

// The scale after 0, 1 and 2 retries. Three more double it.
struct UnitsArgs {
  double first;
  double second;
  double third;
};

template <class Real>
DEVICE Real unit_after(const UnitsArgs& units, u32 retries) {
  const Real first = units.first, second = units.second, third = units.third;
  return ldexp(retries % 3 == 0 ? first : retries % 3 == 1 ? second : third, int(retries / 3));
}

struct Codes {
  INDEX indices[LEVELS], retries;

  DEVICE u32 index(int level) const { return min(u32(indices[level]), u32(ENTRIES - 1)); }

  // What the sum of the codewords is multiplied by: NaN, for what no encoder gives.
  template <class Real>
  DEVICE Real factor(const UnitsArgs& units) const {
    bool is_valid = retries >= 0;
#pragma unroll
    for (int level = 0; level < LEVELS; ++level) is_valid &= u32(indices[level]) < ENTRIES;
    return is_valid ? unit_after<Real>(units, retries) / DENOMINATOR : __int_as_float(0x7fc00000);
  }

  // The sum of the levels' codewords, which a float holds exactly.
  template <class Real>
  DEVICE Run<Real, DIMENSION> integers(const Codeword* codebook) const {
    int sums[DIMENSION] = {};
#pragma unroll
    for (int level = LEVELS - 1; level >= 0; --level) {
      const Codeword codeword = codebook[index(level)];
#pragma unroll
      for (int k = 0; k < DIMENSION; ++k) sums[k] = Q * sums[k] + codeword.at[k];
    }
    Run<Real, DIMENSION> result;
#pragma unroll
    for (int k = 0; k < DIMENSION; ++k) result.at[k] = sums[k];
    return result;
  }

  template <class Real>
  DEVICE Run<Real, DIMENSION> decoded(const Codeword* codebook, const UnitsArgs& units) const {
    Run<Real, DIMENSION> result = integers<Real>(codebook);
    const Real scale = factor<Real>(units);
#pragma unroll
    for (Real& value : result.at) value *= scale;
    return result;
  }
};

// Shared memory serves a warp's scattered reads in a few cycles, where the cache takes one for each lane.
DEVICE const Codeword* copied(const Codeword* codebook, char* target) {
  Codeword* copy = reinterpret_cast<Codeword*>(target);
#pragma unroll 4
  for (int index = threadIdx.x; index < ENTRIES; index += blockDim.x) copy[index] = codebook[index];
  __syncthreads();
  return copy;
}
