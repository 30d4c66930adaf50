// Passes over a whole table: change every value, list the entries, and fill an empty table from such a list.
#include "sparse/_cuda/batch.cuh"

enum Action { CLEAR, SCALE, CLAMP };

struct RewriteArgs {
  TableArgs table;
  i64 blocks;
  i64 action;
  i64 first;  // the factor, or the lower bound
  i64 second;  // the upper bound
};

DEVICE Value rewritten(const RewriteArgs& args, Value x) {
  const Value first = from_field(args.first), second = from_field(args.second);
  if (args.action == SCALE) return FLOATING ? x * first : from_bits(bits_of(x) * bits_of(first));
  x = x < first ? first : x;
  return x > second ? second : x;
}

extern "C" __global__ __launch_bounds__(256) void rewrite_entries(const __grid_constant__ RewriteArgs args) {
  const Table table(args.table);
  const i64 slots = 4 * table.buckets;
  if (args.action == CLEAR) {
    for (i64 pair : grid_stride(args.blocks, slots))
      if (pair < slots) reinterpret_cast<Table::Pair*>(table.slots)[pair] = {0, 0};
    if (blockIdx.x == 0 && threadIdx.x == 0) table.header.stored = 0;
  } else if (table.width == 1) {
    for (i64 slot : grid_stride(args.blocks, slots))
      if (slot < slots && table.key(slot)) *table.value(slot) = rewritten(args, *table.value(slot));
  } else {
    const i64 cells = table.header.stored * table.width;
    for (i64 cell : grid_stride(args.blocks, cells))
      if (cell < cells) table.rows[cell] = rewritten(args, table.rows[cell]);
  }
}

// Entry k has keys[k], and values[k] or else row k. The keys here count from 0.
struct ListArgs {
  TableArgs table;
  i64 blocks;
  i64 length;
  i64* keys;
  Value* values;
  u64* listed;  // starts at 0
};

constexpr int SLOTS_AT_ONCE = 8;

// Single numbers come out roughly in the order of their hashes, so filling another table from them streams too.
extern "C" __global__ __launch_bounds__(256) void list_entries(const __grid_constant__ ListArgs args) {
  const Table table(args.table);
  const i64 slots = 4 * table.buckets;
  for (i64 thread : grid_stride(args.blocks, (slots + SLOTS_AT_ONCE - 1) / SLOTS_AT_ONCE)) {
    const i64 first = (thread - lane()) * SLOTS_AT_ONCE + lane();
    i64 keys[SLOTS_AT_ONCE];
    u32 taken = 0;
#pragma unroll
    for (int k = 0; k < SLOTS_AT_ONCE; ++k) {
      keys[k] = first + 32 * k < slots ? table.key(first + 32 * k) : 0;
      taken += keys[k] != 0;
    }
    taken = __reduce_add_sync(ALL_LANES, taken);
    u64 next = table.width == 1 && taken && lane() == 0 ? atomicAdd(args.listed, u64(taken)) : 0;
    next = __shfl_sync(ALL_LANES, next, 0);
#pragma unroll
    for (int k = 0; k < SLOTS_AT_ONCE; ++k) {
      const u32 slot = first + 32 * k, holders = __ballot_sync(ALL_LANES, keys[k] != 0);
      u64 entry = next + __popc(holders & ((1u << lane()) - 1));
      next += __popc(holders);
      if (keys[k] && table.width != 1) entry = table.payload(slot);
      if (!keys[k] || entry >= args.length) continue;
      args.keys[entry] = keys[k] - 1;
      if (table.width == 1) args.values[entry] = *table.value(slot);
    }
  }
}

extern "C" __global__ __launch_bounds__(256) void fill_table(const __grid_constant__ ListArgs args) {
  const Table table(args.table);
  for (i64 entry : grid_stride(args.blocks, args.length)) {
    if (entry >= args.length) break;
    const u32 slot = table.find_or_claim(args.keys[entry] + 1).slot;
    table.payload(slot) = table.width == 1 ? bits_of(args.values[entry]) : entry;
  }
}
