// Writes out coded keys and values, for a dense step. A crew takes a token.
#include "_kv/_cuda/decoding.cuh"

constexpr int TILE_TOKENS = 1024;

struct DecodeArgs {
  CodedArgs coded;
  VectorsArgs keys;
  VectorsArgs values;
  i64 first;
  i64 tokens;  // a multiple of SEGMENT
  i64 tiles;  // of a head
};

extern "C" __global__ __launch_bounds__(THREADS) void decode_tokens(const __grid_constant__ DecodeArgs args) {
  const u32 row = blockIdx.x / u32(args.tiles), kv_heads = args.coded.kv_heads;
  const i64 start = blockIdx.x % u32(args.tiles) * i64(TILE_TOKENS), stop = min(start + TILE_TOKENS, args.tokens);
  const Head head(args.coded, row);
  const Rotator rotator;
  share_codebook();
  for (i64 token = start + threadIdx.x / CREW; token < stop; token += THREADS / CREW) {
    const i64 position = args.first + token;
    const Scales scales = head.scales[position];
    Piece codes = {};
    Elements mean = {};
    if (has_piece()) codes = head.codes[position * ALL_PIECES], mean = head.means[position / SEGMENT * ALL_PIECES];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      Coordinates x = raised(codes, which);
#pragma unroll
      for (int k = 0; k < OWN_SIZE; ++k) x.at[k] -= excess(k);
      rotator.back(x.at);
#pragma unroll
      for (int k = 0; k < OWN_SIZE; ++k) x.at[k] = 4 * x[k] * scales.of(which) + (which ? 0 : mean[k]);
      const Vectors output(which ? args.values : args.keys, row / kv_heads, row % kv_heads);
      Element* place = const_cast<Element*>(output.start) + token * output.token_stride;
      if (has_piece()) *reinterpret_cast<Elements*>(place) = rounded(x);
    }
  }
}
