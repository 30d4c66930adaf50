// Finds a key's nearest centroids.
#include "attention/_cuda/codes.cuh"

using Key = KEY;

struct KeysArgs {
  const Key* keys;
  i64 batch_stride;
  i64 head_stride;
  i64 token_stride;
  i64 column_stride;
  i64 batch;
  i64 kv_heads;
  i64 tokens;
  const Centroid* centroids;
  const float* phi;
};

// With `together`, the warp shares one subvector's centroids; the distances have the same bits either way.
// Ties go to the lowest code, and a subvector with no finite distance gets 0.
DEVICE u32 nearest_centroid(const KeysArgs& args, i64 batch, i64 head, i64 token, int subvector, bool together) {
  const Key* key = args.keys + batch * args.batch_stride + head * args.head_stride + token * args.token_stride;
  const i64 problem = (batch * args.kv_heads + head) * SUBVECTORS + subvector;
  float x[CENTROID_SIZE], norm = 0;
#pragma unroll
  for (int d = 0; d < SUBVECTOR_SIZE; ++d) {
    x[d] = widened(key[(subvector * SUBVECTOR_SIZE + d) * args.column_stride]);
    norm = fmaf(x[d], x[d], norm);
  }
  if (AUGMENTED) x[CENTROID_SIZE - 1] = sqrtf(fmaxf(args.phi[problem] - norm, 0));
  u32 least = __float_as_int(INF), code = 0;  // A distance's bits are in its order, with NaN past infinity.
  for (int candidate = together ? lane() : 0; candidate < CENTROIDS; candidate += together ? 32 : 1) {
    const Centroid* centroid = args.centroids + (problem * CENTROIDS + candidate) * CENTROID_SIZE;
    float distance = 0;
#pragma unroll
    for (int d = 0; d < CENTROID_SIZE; ++d) {
      const float gap = x[d] - widened(centroid[d]);
      distance = fmaf(gap, gap, distance);
    }
    if (u32(__float_as_int(distance)) < least) least = __float_as_int(distance), code = candidate;
  }
  return together ? u32(Least::warp(u64(least) << 32 | code)) : code;
}

// Also writes the codes one by one, if there is a place for them.
DEVICE u8 coded_byte(const KeysArgs& args, i64 batch, i64 head, i64 token, int byte, bool together, i64* unpacked) {
  u32 packed = 0;
  for (int part = 0; part < PER_BYTE && byte * PER_BYTE + part < SUBVECTORS; ++part) {
    const u32 code = nearest_centroid(args, batch, head, token, byte * PER_BYTE + part, together);
    if (unpacked) unpacked[byte * PER_BYTE + part] = code;
    packed |= code << part * BITS;
  }
  return packed;
}
