// Copies the listed tokens from the host to the GPU. No cache keeps what crosses the bus, so a token is copied only
// for the first query head that lists it, and the others of its KV head are given that copy. A warp takes an entry.
#include "_core/_cuda/groups.cuh"

constexpr int THREADS = 256;

struct ArrayArgs {
  const char* source;
  char* target;
  i64 token_bytes;
};

struct StageArgs {
  ArrayArgs first;   // keys, or codes
  ArrayArgs second;  // values, or scales
  const i64* indices;  // ascending, or tokens may be copied twice
  const i64* lengths;
  i64* places;  // what `indices` are to the staged tokens
  i64 lists;
  i64 list_size;
  i64 group;
  i64 capacity;
  i64 room;  // for staged tokens: a place for each entry of a group's lists, or if that is no fewer, for each token
};

// Returns the token's place in a list, or -1.
DEVICE i64 find(const StageArgs& args, i64 list, i64 token) {
  const i64* tokens = args.indices + list * args.list_size;
  const i64 length = args.lengths[list];
  i64 first = 0;
  for (i64 count = length; count > 1; count -= count / 2) first += tokens[first + count / 2] <= token ? count / 2 : 0;
  return length > 0 && tokens[first] == token ? first : -1;
}

template <int BYTES>
DEVICE void copy(const ArrayArgs& args, i64 from, i64 to) {
  struct alignas(BYTES) Piece { u8 bytes[BYTES]; };
  const Piece* source = reinterpret_cast<const Piece*>(args.source + from * args.token_bytes);
  Piece* target = reinterpret_cast<Piece*>(args.target + to * args.token_bytes);
  for (int k : Warp().share(args.token_bytes / BYTES)) target[k] = source[k];
}

extern "C" __global__ __launch_bounds__(THREADS) void stage_tokens(const __grid_constant__ StageArgs args) {
  const i64 entry = (i64(blockIdx.x) * THREADS + threadIdx.x) / 32;
  const i64 list = entry / args.list_size, at = entry % args.list_size, kv_head = list / args.group;
  if (list >= args.lists) return;
  const i64 token = args.indices[entry];
  if (at >= args.lengths[list] || token < 0 || token >= args.capacity) {
    if (lane() == 0) args.places[entry] = token < 0 ? -1 : args.room;
    return;
  }
  const i64 rank = list % args.group, own = rank * args.list_size + at;
  u64 earliest = own;
  for (i64 earlier : Warp().share(rank))
    if (const i64 found = find(args, kv_head * args.group + earlier, token); found >= 0)
      earliest = min(earliest, u64(earlier * args.list_size + found));
  earliest = Least::warp(earliest);
  const i64 place = args.room == args.capacity ? token : earliest;
  if (lane() == 0) args.places[entry] = place;
  if (earliest != own) return;
  const i64 from = kv_head * args.capacity + token, to = kv_head * args.room + place;
  copy<FIRST_BYTES>(args.first, from, to), copy<SECOND_BYTES>(args.second, from, to);
}
