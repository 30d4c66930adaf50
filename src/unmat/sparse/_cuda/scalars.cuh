// Applies an admitted batch of single numbers. Updates of one key merge within the warp, and then in
// the block's cache, so a hot key costs the table one atomic a block.
#include "sparse/_cuda/admission.cuh"

constexpr int CACHE_ENTRIES = 256;

// A key gets an entry once a warp has seen it twice, if that entry is still free. None is evicted.
struct Cache {
  u64 names[CACHE_ENTRIES];
  Value totals[CACHE_ENTRIES];

  static DEVICE Cache& of_block() { return *reinterpret_cast<Cache*>(shared_memory() + GROUP_BYTES); }

  // A block barrier must follow.
  DEVICE void reset(int reduce) {
    for (int entry = threadIdx.x; entry < CACHE_ENTRIES; entry += blockDim.x) {
      names[entry] = 0;
      totals[entry] = identity(reduce);
    }
  }

  DEVICE bool absorb(int reduce, u64 name, Value x, bool repeated) {
    const int entry = name * 0x9e3779b97f4a7c15ULL >> 56;
    u64 there = *static_cast<volatile u64*>(&names[entry]);
    if (there == 0 && repeated && (there = atomicCAS(&names[entry], u64(0), name)) == 0) there = name;
    if (there == name) combine_atomically(reduce, &totals[entry], x);
    return there == name;
  }
};

// Each lane gets the total of its own number and its later peers', by pointer jumping.
DEVICE Value merged_with_peers(int reduce, u32 peers, Value x) {
  for (int next = __ffs(peers & ~1u << lane()) - 1; __ballot_sync(ALL_LANES, next >= 0);) {
    const int from = next < 0 ? lane() : next;
    const Value other = __shfl_sync(ALL_LANES, x, from);
    if (next >= 0) x = combined(reduce, x, other);
    next = __shfl_sync(ALL_LANES, next, from);
  }
  return x;
}

// Returns whether it made a new entry. Only a sum has notes that are not placed, and a free slot holds 0.
DEVICE bool apply_one(const Table& table, int reduce, Note note, Value x) {
  const Place place = note.placed() ? Place{note.slot(), false} : table.find_or_claim(note.word);
  combine_atomically(reduce, table.value(place.slot), x);
  return place.created;
}

// Returns how many entries this thread made.
DEVICE u32 apply_scalars(const Table& table, const ValuesArgs& values, Notes notes, i64 count, i64 blocks,
                         int reduce) {
  Cache& cache = Cache::of_block();
  u32 created = 0;
  for (i64 update : grid_stride(blocks, count)) {
    const i64 name = update < count ? notes[update].name() : 0;
    Value x = update < count ? value_at(values, update) : 0;
    const u32 peers = __match_any_sync(ALL_LANES, name);
    x = merged_with_peers(reduce, peers, x);
    if (!name || leader_of(peers) != lane() || cache.absorb(reduce, name, x, __popc(peers) > 1)) continue;
    created += apply_one(table, reduce, {name}, x);
  }
  __syncthreads();
  for (int entry = threadIdx.x; entry < CACHE_ENTRIES; entry += blockDim.x)
    if (cache.names[entry]) created += apply_one(table, reduce, {i64(cache.names[entry])}, cache.totals[entry]);
  return created;
}

DEVICE void raise_scalars(const Table& table, Notes notes, i64 count, i64 blocks, Value floor) {
  for (i64 update : grid_stride(blocks, count))
    if (update < count) raise_to(table.value(notes[update].slot()), floor);
}
