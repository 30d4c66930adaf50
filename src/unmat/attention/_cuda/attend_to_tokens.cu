// Attention over listed tokens whose keys and values are stored as they are.
#include "attention/_cuda/attending.cuh"

struct AttendArgs {
  VectorsArgs keys;
  VectorsArgs values;
  ListArgs list;
};

struct PlainSource {
  static constexpr int AT_ONCE = VECTORS_AT_ONCE;
  using Sums = float[OWN_SIZE];
  struct Token { Vector key, value; };
  const Vectors keys, values;
  const Probe probe;

  DEVICE PlainSource(const AttendArgs& args, u32 batch, u32 kv_head, const Probe& probe)
      : keys(args.keys, batch, kv_head), values(args.values, batch, kv_head), probe(probe) {}

  DEVICE Token load(i64 token, i64, bool exists) const {
    return {keys.load(token, exists), values.load(token, exists)};
  }

  DEVICE float dot(const Token& token) const { return probe.dot(token.key); }

  DEVICE void add(const Token& token, bool counts, float share, Sums& sums) const {
    if (!counts) return;  // It may hold anything.
#pragma unroll
    for (int k = 0; k < OWN_SIZE; ++k) sums[k] = fmaf(share, token.value[k], sums[k]);
  }

  DEVICE void restore(Sums&) const {}
};

extern "C" __global__ __launch_bounds__(256, 2) void attend_to_tokens(const __grid_constant__ AttendArgs args) {
  attend_to_list<PlainSource>(args.list, args);
}
