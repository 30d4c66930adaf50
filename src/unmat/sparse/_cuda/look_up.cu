// Reads the entries at a batch of indices. An absent key, or an index outside the shape, gives 0.
#include "sparse/_cuda/batch.cuh"

struct LookupArgs {
  TableArgs table;
  IndicesArgs indices;
  i64 blocks;
  Value* found;
  i64* alarm;  // In the host's memory, if given: set for a bad index here, or an unreported rejection.
};

DEVICE u32 slot_of(const LookupArgs& args, const Table& table, i64 query, bool& bad) {
  if (query >= args.indices.length) return NOWHERE;
  const i64 key = key_at(args.indices, table.header, query);
  bad |= !key;
  return key ? table.find(key) : NOWHERE;
}

extern "C" __global__ __launch_bounds__(256) void look_up(const __grid_constant__ LookupArgs args) {
  const Table table(args.table);
  const i64 count = args.indices.length, width = table.width;
  bool bad = table.header.bad_batches || table.header.full_batches;
  if (width == 1) {
    for (i64 query : grid_stride(args.blocks, count)) {
      const u32 slot = slot_of(args, table, query, bad);
      if (query < count) args.found[query] = slot == NOWHERE ? 0 : *table.value(slot);
    }
  } else {
    // Rows of no width still have their indices checked.
    for (i64 thread : grid_stride(args.blocks, Patch::threads_for(count, max(width, 1LL)))) {
      const Patch patch(thread, max(width, 1LL));
      const u32 slot = slot_of(args, table, patch.first_update + lane(), bad);
      const u32 own_row = slot == NOWHERE ? NOWHERE : table.payload(slot);
#pragma unroll 4
      for (int step = 0; step < patch.steps; ++step) {
        const Patch::Cell cell = patch.cell(step);
        const u32 row = __shfl_sync(ALL_LANES, own_row, cell.owner);
        const i64 query = patch.first_update + cell.owner;
        if (query < count && width)
          args.found[query * width + cell.column] = row == NOWHERE ? 0 : table.row(row)[cell.column];
      }
    }
  }
  if (args.alarm && __syncthreads_or(bad) && threadIdx.x == 0) *args.alarm = 1;
}
