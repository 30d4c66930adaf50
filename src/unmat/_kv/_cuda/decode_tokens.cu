// Writes out coded keys and values, for a dense step. A crew takes a token.
#include "_kv/_cuda/decoding.cuh"

constexpr int THREADS = 256, TILE_TOKENS = 256;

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
  const Decoder decoder(shared_memory());
  const Rotator rotator;
  for (i64 token = start + threadIdx.x / CREW; token < stop; token += THREADS / CREW) {
    const i64 position = args.first + token;
    const Scales scales = head.scales[position];
    Codes codes = {};
    Piece mean = {};
    if (has_block()) codes = head.codes[position * BLOCKS], mean = head.means[position / SEGMENT * BLOCKS];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      Coordinates block = decoder(codes, which);
      rotator.back(block.at);
#pragma unroll
      for (int k = 0; k < 8; ++k) block.at[k] = 4 * block[k] * scales.of(which) + (which ? 0 : mean[k]);
      const Vectors output(which ? args.values : args.keys, row / kv_heads, row % kv_heads);
      Element* place = const_cast<Element*>(output.start) + token * output.token_stride;
      if (has_block()) *reinterpret_cast<Piece*>(place) = piece_of(block.at);
    }
  }
}
