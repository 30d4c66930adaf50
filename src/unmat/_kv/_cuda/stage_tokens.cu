// Copies the listed tokens from the host to the GPU. No cache keeps what crosses the bus, so a token is copied only
// for the first query head that lists it, and the others of its KV head are given that copy. A lane takes an entry.
#include "_core/_cuda/groups.cuh"

constexpr int THREADS = 128;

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

// The whole warp copies each lane's token, unless its `from` is -1.
template <int BYTES>
DEVICE void copy(const ArrayArgs& args, i64 from, i64 to) {
  struct alignas(BYTES) Piece { u8 bytes[BYTES]; };
  const u32 pieces = args.token_bytes / BYTES;
  for (u32 item = lane(); item < 32 * pieces; item += 32) {
    const i64 source = __shfl_sync(ALL_LANES, from, item / pieces), target = __shfl_sync(ALL_LANES, to, item / pieces);
    if (source < 0) continue;
    const Piece piece = reinterpret_cast<const Piece*>(args.source)[source * pieces + item % pieces];
    reinterpret_cast<Piece*>(args.target)[target * pieces + item % pieces] = piece;
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void stage_tokens(const __grid_constant__ StageArgs args) {
  const i64 entry = i64(blockIdx.x) * THREADS + threadIdx.x, list = entry / args.list_size, at = entry % args.list_size;
  const i64 kv_head = list / args.group, rank = list % args.group, token = list < args.lists ? args.indices[entry] : -1;
  const bool exists = token >= 0 && token < args.capacity && at < args.lengths[list];
  i64 earliest = 0, found = -1;
  while (exists && earliest < rank && (found = find(args, list - rank + earliest, token)) < 0) ++earliest;
  const i64 place = args.room == args.capacity ? token : earliest * args.list_size + (found < 0 ? at : found);
  if (list < args.lists) args.places[entry] = exists ? place : token < 0 ? -1 : args.room;
  const i64 from = exists && found < 0 ? kv_head * args.capacity + token : -1, to = kv_head * args.room + place;
  copy<FIRST_BYTES>(args.first, from, to), copy<SECOND_BYTES>(args.second, from, to);
}
