// Codes keys onto the end of an index. Without counters it only codes them, as a step of k-means does.
#include "attention/_cuda/coding.cuh"

struct AppendArgs {
  KeysArgs keys;
  i64 blocks;
  i64 together;  // A warp takes one token, not 32: for a few keys, the wait matters more than the work.
  u8* codes;
  i64 code_rows;
  int* positions;
  i64 capacity;
  i64* counters;
  const u8* mask;
  const i64* real_so_far;  // the mask's running sums, unless it is one token wide
};

DEVICE i64 real_up_to(const AppendArgs& args, i64 batch, i64 token) {
  const i64 at = batch * args.keys.tokens + token;
  return args.real_so_far ? args.real_so_far[at] : args.mask ? args.mask[at] : token + 1;
}

extern "C" __global__ __launch_bounds__(128) void append_keys(const __grid_constant__ AppendArgs args) {
  const KeysArgs& keys = args.keys;
  const i64 length = args.counters ? args.counters[LENGTH] : 0;
  const bool fits = length + keys.tokens <= args.capacity;
  const i64 tile = args.together ? 1 : 32, tiles = (keys.tokens + tile - 1) / tile, warps = blockDim.x / 32;
  const i64 items = fits ? keys.batch * keys.kv_heads * tiles * WIDTH : 0;
  for (i64 item = blockIdx.x * warps + threadIdx.x / 32; item < items; item += args.blocks * warps) {
    const i64 byte = item % WIDTH, row = item / WIDTH / tiles, token = item / WIDTH % tiles * tile + lane() % tile;
    const i64 batch = row / keys.kv_heads, head = row % keys.kv_heads;
    if (token >= keys.tokens || (args.mask && !args.mask[batch * keys.tokens + token])) continue;
    const i64 rank = (args.counters ? args.counters[COUNTS + batch] : 0) + real_up_to(args, batch, token) - 1;
    const u8 code = coded_byte(keys, batch, head, token, byte, args.together, nullptr);
    if (lane() >= tile) continue;
    args.codes[(row * args.code_rows + rank) * WIDTH + byte] = code;
    if (args.counters && head == 0 && byte == 0) args.positions[batch * args.capacity + rank] = length + token;
  }
  if (!args.counters) return;

  // Every block has read the counters by the time that the last one finishes.
  __syncthreads();
  u64* const finished = reinterpret_cast<u64*>(args.counters + FINISHED);
  if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(finished, u64(1)) == args.blocks - 1)) return;
  for (i64 batch = threadIdx.x; fits && batch < keys.batch; batch += blockDim.x)
    args.counters[COUNTS + batch] += real_up_to(args, batch, keys.tokens - 1);
  if (threadIdx.x == 0) {
    args.counters[fits ? LENGTH : REJECTED] += keys.tokens;
    *finished = 0;
  }
}
