// An open-addressing table. A bucket is 64 bytes, one access to DRAM: two sectors, each of two keys and
// then their two payloads. A payload is the value itself or, for entries wider than one number, the index
// of a row. Key 0 marks a free slot, whose payload is 0 too.
// Invariant: every slot before a key's, in its order of probing, is taken.
#include "sparse/_cuda/values.cuh"

constexpr int MAX_DIMENSIONS = 8;
constexpr u32 NOWHERE = ~0u;

// _header.py mirrors this. The fields from `stored` to `bad_index` are _store.py's Counters.
struct Header {
  i64 home;  // the header's own address
  i64 slots;
  i64 rows;
  i64 buckets;
  i64 capacity;
  i64 stored;
  i64 updates;
  i64 new_keys;
  i64 batches;
  i64 nanoseconds;
  i64 bad_batches;
  i64 full_batches;
  i64 bad_dimension;
  i64 bad_index;
  i64 started;  // when the batch in hand did
  i64 first_bad;  // its first bad update, counted from the end
  i64 sizes[MAX_DIMENSIONS];
  i64 strides[MAX_DIMENSIONS];
  u64 barrier[2];  // This and the rest are 0 between launches.
  u64 finished;
  u64 claimed_rows;
};

struct TableArgs {
  Header* header;
  i64* slots;
  Value* rows;
  i64 buckets;
  i64 width;
};

DEVICE u64 scrambled(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
  return (x ^ x >> 27) * 0x94d049bb133111ebULL;
}

// A generator of full period, so every bucket comes up, and full ones do not grow into runs.
DEVICE u64 next_probe(u64 hash) { return hash * 6364136223846793005ULL + 1442695040888963407ULL; }

struct Place {
  u32 slot;
  bool created;
};

struct Table {
  struct alignas(16) Pair { i64 first, second; };
  struct Glance { int match, free; };  // positions in a bucket, or 4

  Header& header;
  i64* slots;
  Value* rows;
  u64 buckets;
  i64 width;

  // A captured graph holds the addresses of a table that may since have moved, so the header's are used.
  // A copy of the header, as torch.compile may make, belongs with the copies that came with it.
  DEVICE explicit Table(const TableArgs& args) : header(*args.header), width(args.width) {
    const bool original = header.home == i64(args.header);
    slots = in_global_memory(original ? reinterpret_cast<i64*>(header.slots) : args.slots);
    rows = in_global_memory(original ? reinterpret_cast<Value*>(header.rows) : args.rows);
    buckets = original ? header.buckets : args.buckets;
  }

  DEVICE i64& key(u32 slot) const { return slots[u64(slot >> 1) * 4 + (slot & 1)]; }
  DEVICE i64& payload(u32 slot) const { return (&key(slot))[2]; }
  DEVICE Value* value(u32 slot) const { return reinterpret_cast<Value*>(&payload(slot)); }
  DEVICE Value* row(u32 index) const { return rows + index * width; }

  DEVICE u32 first_slot(u64 hash) const { return 4 * u32(__umul64hi(hash, buckets)); }

  // A cached copy will do: a key, once seen, stays, and a slot that looks free is taken only by an atomic.
  DEVICE Glance glance(u32 first, i64 wanted) const {
    const Pair* bucket = reinterpret_cast<const Pair*>(&key(first));
    const Pair low = bucket[0], high = bucket[2];
    const auto position = [&](i64 x) {
      return low.first == x ? 0 : low.second == x ? 1 : high.first == x ? 2 : high.second == x ? 3 : 4;
    };
    return {position(wanted), position(0)};
  }

  DEVICE u32 find(i64 wanted) const {
    for (u64 hash = scrambled(wanted);; hash = next_probe(hash)) {
      const u32 first = first_slot(hash);
      const Glance seen = glance(first, wanted);
      if (seen.match < 4) return first + seen.match;
      if (seen.free < 4) return NOWHERE;
    }
  }

  // Gives up, with the slot NOWHERE, after `patience` full buckets.
  DEVICE Place find_or_claim(i64 wanted, u32 patience = ~0u) const {
    for (u64 hash = scrambled(wanted); patience--; hash = next_probe(hash)) {
      const u32 first = first_slot(hash);
      const Glance seen = glance(first, wanted);
      if (seen.match < 4) return {first + seen.match, false};
      for (u32 slot = first + seen.free; slot < first + 4; ++slot) {
        const i64 there = atomicCAS(reinterpret_cast<u64*>(&key(slot)), u64(0), u64(wanted));
        if (there == 0 || there == wanted) return {slot, there == 0};
      }
    }
    return {NOWHERE, false};
  }
};
