// Readies a step for a caller who keeps int64 codes [B, n, Hkv, m]: extends a copy of them by the new keys,
// packs them all, and zeroes the weights. The first blocks take the new keys, which have the longest wait.
#include "attention/_cuda/coding.cuh"

struct CodebookArgs {
  KeysArgs keys;
  i64 coding_blocks;
  i64 copying_blocks;
  const i64* old_book;
  i64 old_tokens;
  i64* new_book;  // not given if there is no new key
  u8* codes;
  i64 code_rows;
  i64 offset;  // the rank of the book's first key
  u8* weights;
  i64 weight_bytes;
};

DEVICE void code_new_keys(const CodebookArgs& args) {
  const KeysArgs& keys = args.keys;
  const i64 step = args.coding_blocks * (blockDim.x / 32);
  const i64 items = keys.batch * keys.kv_heads * keys.tokens * WIDTH;
  // Each of a warp's loads touches 32 centroids, so warps on one multiprocessor would queue for its cache.
  for (i64 item = threadIdx.x / 32 * args.coding_blocks + blockIdx.x; item < items; item += step) {
    const i64 byte = item % WIDTH, token = item / WIDTH % keys.tokens, row = item / WIDTH / keys.tokens;
    const i64 batch = row / keys.kv_heads, head = row % keys.kv_heads;
    const i64 in_book = batch * (args.old_tokens + keys.tokens) + args.old_tokens + token;
    i64* const unpacked = lane() ? nullptr : args.new_book + (in_book * keys.kv_heads + head) * SUBVECTORS;
    const u8 code = coded_byte(keys, batch, head, token, byte, true, unpacked);
    if (lane() == 0) args.codes[(row * args.code_rows + args.offset + args.old_tokens + token) * WIDTH + byte] = code;
  }
}

// The codes that one load or store moves.
constexpr int PAIR = SUBVECTORS % 2 ? 1 : 2;
struct alignas(8 * PAIR) Pair { i64 codes[PAIR]; };

// Copies and packs the codes of eight bytes of one head. A code too large for its bits keeps only those.
DEVICE void pack_word(const CodebookArgs& args, i64 batch, i64 head, i64 word) {
  constexpr int KEYS = WIDTH < 8 ? 8 / WIDTH : 1, PAIRS = (WIDTH <= 8 ? SUBVECTORS : 8 * PER_BYTE) / PAIR;
  const i64 heads = args.keys.kv_heads, first = 8 * word / WIDTH - args.offset;
  const int subvector = 8 * word % WIDTH * PER_BYTE;
  const i64 at = (first * heads + head) * SUBVECTORS + subvector, step = heads * SUBVECTORS;
  const i64* source = args.old_book + batch * args.old_tokens * step + at;
  i64* const copy = args.new_book + batch * (args.old_tokens + args.keys.tokens) * step + at;
  const auto exists = [&](int key, int pair) {
    return u64(first + key) < u64(args.old_tokens) && subvector + pair * PAIR < SUBVECTORS;
  };
  Pair pairs[KEYS][PAIRS] = {};
#pragma unroll
  for (int k = 0; k < KEYS * PAIRS; ++k)
    if (exists(k / PAIRS, k % PAIRS))
      pairs[k / PAIRS][k % PAIRS] = reinterpret_cast<const Pair*>(source + k / PAIRS * step)[k % PAIRS];
  u64 packed = 0;
#pragma unroll
  for (int k = 0; k < KEYS * PAIRS; ++k) {
    const int key = k / PAIRS, pair = k % PAIRS;
    if (args.new_book && exists(key, pair)) reinterpret_cast<Pair*>(copy + key * step)[pair] = pairs[key][pair];
#pragma unroll
    for (int code = pair * PAIR; code < (pair + 1) * PAIR; ++code) {
      const int place = 8 * (key * WIDTH + code / PER_BYTE) + code % PER_BYTE * BITS;
      packed |= u64(pairs[key][pair].codes[code % PAIR] & CENTROIDS - 1) << place;
    }
  }
  u8* const target = args.codes + (batch * heads + head) * args.code_rows * WIDTH + 8 * word;
  const i64 left = (args.offset + args.old_tokens) * WIDTH - 8 * word;
  if (left >= 8) *reinterpret_cast<u64*>(target) = packed;
  else for (int k = 0; k < left; ++k) target[k] = packed >> 8 * k;  // New keys have the rest.
}

extern "C" __global__ __launch_bounds__(256, 2) void extend_codebook(const __grid_constant__ CodebookArgs args) {
  if (blockIdx.x < args.coding_blocks) return code_new_keys(args);
  const i64 first = (blockIdx.x - args.coding_blocks) * blockDim.x + threadIdx.x;
  const i64 step = args.copying_blocks * blockDim.x, heads = args.keys.kv_heads;
  const i64 words = ((args.offset + args.old_tokens) * WIDTH + 7) / 8;
  for (i64 item = first; item < args.keys.batch * words * heads; item += step)
    pack_word(args, item / heads / words, item % heads, item / heads % words);
  for (i64 at = first; at < args.weight_bytes / 8; at += step) reinterpret_cast<u64*>(args.weights)[at] = 0;
  if (first < args.weight_bytes % 8) args.weights[args.weight_bytes - 1 - first] = 0;
}
