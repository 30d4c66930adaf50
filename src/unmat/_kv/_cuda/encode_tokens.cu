// Codes whole segments of keys and values, as reference.py does. A warp takes a vector, and searches block by block.
// In a decoding step it keeps the new token, and in one step of SEGMENT codes the segment that leaves the window.
#include "_kv/_cuda/coded.cuh"
#include "lattice/_cuda/beam.cuh"

constexpr int WARPS = 4;

struct EncodeArgs {
  CodedArgs coded;
  VectorsArgs keys;  // the segments, or a step's token
  VectorsArgs values;
  i64 rows;  // B × Hkv
  i64 warps;
  i64 first;
  i64 tokens;
  const i64* length;  // null, unless it is a step
  const i64* counts;  // of each batch row's real tokens
  const u8* real;  // or null
  i64 window;
};

DEVICE void keep_token(const EncodeArgs& args, i64 row, i64 position) {
  const CodedArgs& coded = args.coded;
  const i64 batch = row / coded.kv_heads, head = row % coded.kv_heads, rank = args.counts[batch];
  const bool is_sink = rank < coded.sink && (!args.real || args.real[batch]);
  Element* exact = coded.exact + row * (coded.sink + coded.ring) * 2 * DIMENSIONS;
  for (int at = lane(); at < 2 * DIMENSIONS; at += 32) {
    const VectorsArgs& from = at < DIMENSIONS ? args.keys : args.values;
    const Element number =
        from.vectors[batch * from.batch_stride + head * from.head_stride + at % DIMENSIONS * from.column_stride];
    exact[(coded.sink + position % coded.ring) * 2 * DIMENSIONS + at] = number;
    if (is_sink) exact[rank * 2 * DIMENSIONS + at] = number;
  }
  if (is_sink && head == 0 && lane() == 0) coded.sink_positions[batch * coded.sink + rank] = position;
}

// Every crew of the warp has the same vector.
DEVICE Piece vector_at(const EncodeArgs& args, i64 row, i64 position, int which) {
  const u32 kv_heads = args.coded.kv_heads;
  if (!has_block()) return {};
  if (!args.length) {
    const Vectors given(which ? args.values : args.keys, u32(row) / kv_heads, u32(row) % kv_heads);
    return *reinterpret_cast<const Piece*>(given.start + (position - args.first) * given.token_stride);
  }
  const i64 slot = args.coded.sink + u32(position) % u32(args.coded.ring);
  return Head(args.coded, row).exact[(2 * slot + which) * BLOCKS];
}

DEVICE Piece mean_of_keys(const EncodeArgs& args, i64 row, i64 start) {
  float sums[8] = {};
#pragma unroll 4
  for (int token = 0; token < SEGMENT; ++token) {
    const Piece key = vector_at(args, row, start + token, 0);
#pragma unroll
    for (int k = 0; k < 8; ++k) sums[k] += key[k] - key[k] == 0 ? key[k] / SEGMENT : 0;
  }
  return piece_of(sums);
}

struct Code {
  u32 path;  // of the lane's block
  float scale;
};

DEVICE Code code_of(Coordinates x, const BeamSearch& search) {
  constexpr float shift[8] = {SHIFT};
  float peak = 0, squares = 0, targets[8];
#pragma unroll
  for (float own : x.at) peak = fmaxf(peak, fabsf(own));
#pragma unroll
  for (int gap = 1; gap < CREW; gap *= 2) peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, gap));
#pragma unroll
  for (float& own : x.at) own /= peak == 0 ? 1 : peak;
  Rotator().forward(x.at);
#pragma unroll
  for (float own : x.at) squares = fmaf(own, own, squares);
  squares = sum_of_crew(squares);
  const float factor = squares > 0 ? float(STEPS_PER_DEVIATION) / sqrtf(squares / DIMENSIONS) : 0;
#pragma unroll
  for (int k = 0; k < 8; ++k) targets[k] = fminf(fmaxf(rintf(x[k] * factor), -REACH), REACH);

  u32 path = 0;
  float product = 0;
#pragma unroll 1
  for (int block = 0; block < BLOCKS; ++block) {
    Point target;
#pragma unroll
    for (int k = 0; k < 8; ++k) target.at[k] = __shfl_sync(ALL_LANES, targets[k], block) + shift[k];
    const Survivor best = search(target, BITS);
    const u32 best_path = __shfl_sync(ALL_LANES, best.path, 0);
    if (own_block() == block) path = best_path;
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const float residual = __shfl_sync(ALL_LANES, best.residual.at[k], 0);
      if (own_block() == block) product = fmaf((targets[k] - residual) / RESOLUTION, x[k], product);
    }
  }
  product = sum_of_crew(product);
  return {path, squares == 0 ? 0 : squares / product * peak};
}

DEVICE void encode_vector(const EncodeArgs& args, i64 row, i64 position, int which, const BeamSearch& search) {
  const Piece stored = vector_at(args, row, position, which);
  const Piece mean = which ? Piece{} : mean_of_keys(args, row, position & -SEGMENT);
  Coordinates x;
#pragma unroll
  for (int k = 0; k < 8; ++k) x.at[k] = stored[k] - mean[k];
  const Code code = code_of(x, search);
  if (lane() >= BLOCKS) return;
  const Head head(args.coded, row);
  struct alignas(BITS == 3 ? 1 : BITS) Bytes { u8 at[BITS]; } bytes;
#pragma unroll
  for (int level = 0; level < BITS; ++level) bytes.at[level] = code.path >> 8 * level;
  reinterpret_cast<Bytes*>(head.codes + position * BLOCKS)[which] = bytes;
  if (lane() == 0) store(reinterpret_cast<BFloat16*>(head.scales + position)[which], code.scale);
  if (!which && position % SEGMENT == 0) head.means[position / SEGMENT * BLOCKS] = mean;
}

extern "C" __global__ __launch_bounds__(32 * WARPS) void encode_tokens(const __grid_constant__ EncodeArgs args) {
  const i64 warp = i64(blockIdx.x) * WARPS + threadIdx.x / 32;
  i64 first = args.first, tokens = args.tokens;
  if (args.length) {
    const i64 position = *args.length;
    for (i64 row = warp; row < args.rows; row += args.warps) keep_token(args, row, position);
    first = coded_tokens(position, args.window), tokens = coded_tokens(position + 1, args.window) - first;
    if (!tokens || first + tokens > args.coded.capacity) return;
  }
  const BeamSearch search;
  for (i64 item = warp; item < 2 * tokens * args.rows; item += args.warps)
    encode_vector(args, item / 2 / tokens, first + item / 2 % tokens, item % 2, search);
}
