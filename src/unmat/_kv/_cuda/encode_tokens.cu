// Codes whole segments of keys and values, as reference.py does. A crew takes a vector.
// In a decoding step it keeps the new token, and in one step of SEGMENT codes the segment that leaves the window.
#include "_kv/_cuda/coded.cuh"
#include "lattice/_cuda/rounding.cuh"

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

DEVICE int own_crew() { return lane() / CREW; }

DEVICE void keep_token(const EncodeArgs& args, i64 row, i64 position) {
  const CodedArgs& coded = args.coded;
  const i64 batch = row / coded.kv_heads, head = row % coded.kv_heads, rank = args.counts[batch];
  const bool is_sink = rank < coded.sink && (!args.real || args.real[batch]);
  Element* exact = reinterpret_cast<Element*>(coded.exact) + row * (coded.sink + coded.ring) * 2 * DIMENSIONS;
  for (int at = lane(); at < 2 * DIMENSIONS; at += 32) {
    const VectorsArgs& from = at < DIMENSIONS ? args.keys : args.values;
    const Element number =
        from.vectors[batch * from.batch_stride + head * from.head_stride + at % DIMENSIONS * from.column_stride];
    exact[(coded.sink + position % coded.ring) * 2 * DIMENSIONS + at] = number;
    if (is_sink) exact[rank * 2 * DIMENSIONS + at] = number;
  }
  if (is_sink && head == 0 && lane() == 0) coded.sink_positions[batch * coded.sink + rank] = position;
}

DEVICE Elements vector_at(const EncodeArgs& args, i64 row, i64 position, int which) {
  const u32 kv_heads = args.coded.kv_heads;
  if (!has_piece()) return {};
  if (!args.length) {
    const Vectors given(which ? args.values : args.keys, u32(row) / kv_heads, u32(row) % kv_heads);
    return *reinterpret_cast<const Elements*>(given.start + (position - args.first) * given.token_stride);
  }
  const i64 slot = args.coded.sink + u32(position) % u32(args.coded.ring);
  return Head(args.coded, row).exact[(2 * slot + which) * ALL_PIECES];
}

DEVICE Elements mean_of_keys(const EncodeArgs& args, i64 row, i64 start) {
  Coordinates sums = {};
#pragma unroll 2
  for (int token = own_crew(); token < SEGMENT; token += 32 / CREW) {
    const Elements key = vector_at(args, row, start + token, 0);
#pragma unroll
    for (int k = 0; k < OWN_SIZE; ++k) sums.at[k] += key[k] - key[k] == 0 ? key[k] / SEGMENT : 0;
  }
#pragma unroll
  for (int gap = CREW; gap < 32; gap *= 2)
#pragma unroll
    for (float& sum : sums.at) sum += __shfl_xor_sync(ALL_LANES, sum, gap);
  return rounded(sums);
}

// Writes the codes of the lane's two blocks, between those of the token's other vector, and returns the scale.
DEVICE float encode(Coordinates x, const Rounding& rounding, u8* codes) {
  float peak = 0, squares = 0, product = 0;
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
  const float factor = float(UNITS_PER_DEVIATION) / sqrtf(squares / DIMENSIONS);

#pragma unroll 1
  for (int block = 0; block < 2; ++block) {
    Point own, target;
#pragma unroll
    for (int k = 0; k < 8; ++k) own.at[k] = x[k], target.at[k] = squares > 0 ? x[k] * factor : 0, x.at[k] = x[8 + k];
    const u32 path = rounding(target, has_piece());
    if (!has_piece()) continue;
    const Octet bytes = bytes_of([&](int level) { return CODEWORDS[path >> 8 * level & 255]; });
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const int integer = 4 * ((k < 4 ? bytes.first : bytes.second) >> k % 4 * 8 & 255) - offset_of(k);
      product = fmaf(integer, own.at[k], product);
    }
    struct alignas(BITS == 3 ? 1 : BITS) Bytes { u8 at[BITS]; } levels;
#pragma unroll
    for (int level = 0; level < BITS; ++level) levels.at[level] = path >> 8 * level;
    reinterpret_cast<Bytes*>(codes)[2 * block] = levels;
  }
  product = sum_of_crew(product);
  return squares == 0 ? 0 : squares / product * peak;
}

DEVICE void encode_vector(const EncodeArgs& args, i64 row, i64 position, int which, const Rounding& rounding) {
  const Head head(args.coded, row);
  const Elements stored = vector_at(args, row, position, which);
  const Elements mean = which ? Elements{} : mean_of_keys(args, row, position & -SEGMENT);
  if (!which && position % SEGMENT == 0 && has_piece()) head.means[position / SEGMENT * ALL_PIECES] = mean;
  Coordinates x;
#pragma unroll
  for (int k = 0; k < OWN_SIZE; ++k) x.at[k] = stored[k] - mean[k];
  const float scale = encode(x, rounding, reinterpret_cast<u8*>(head.codes + position * ALL_PIECES) + BITS * which);
  if (own_piece() == 0) store(reinterpret_cast<BFloat16*>(head.scales + position)[which], scale);
}

extern "C" __global__ __launch_bounds__(32 * WARPS, 3) void encode_tokens(const __grid_constant__ EncodeArgs args) {
  const i64 warp = i64(blockIdx.x) * WARPS + threadIdx.x / 32;
  i64 first = args.first, tokens = args.tokens;
  if (args.length) {
    const i64 position = *args.length;
    for (i64 row = warp; row < args.rows; row += args.warps) keep_token(args, row, position);
    first = coded_tokens(position, args.window), tokens = coded_tokens(position + 1, args.window) - first;
    if (!tokens || first + tokens > args.coded.capacity) return;
  }
  const Rounding rounding;
  // A warp takes neighbouring keys of one segment, or their values.
  const i64 runs = tokens * CREW / 32;
  for (i64 item = warp; item < 2 * runs * args.rows; item += args.warps)
    encode_vector(args, item / 2 / runs, first + item / 2 % runs * (32 / CREW) + own_crew(), item % 2, rounding);
}
