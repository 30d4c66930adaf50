// Applies an admitted batch of rows, all of whose notes are placed. The updates of one key in a patch
// merge before they reach the table.
#include "sparse/_cuda/admission.cuh"

constexpr int LOADS_AT_ONCE = 4;

// New rows are consecutive. They get their start here, so unused rows need never be cleared.
DEVICE void start_rows(const Table& table, i64 first, i64 count, i64 blocks, int reduce) {
  Value* const cells = table.row(first);
  for (i64 cell : grid_stride(blocks, count * table.width))
    if (cell < count * table.width) cells[cell] = identity(reduce);
}

// This lane's update in a patch: its row and, if it is the row's first, the lanes of all the row's updates.
struct RowGroup {
  u32 row, members;

  DEVICE RowGroup(const Table& table, Notes notes, i64 count, const Patch& patch) {
    const i64 update = patch.first_update + lane();
    row = update < count ? table.payload(notes[update].slot()) : NOWHERE;
    const u32 peers = __match_any_sync(ALL_LANES, row);
    members = row != NOWHERE && leader_of(peers) == lane() ? peers : 0;
  }
};

DEVICE Value merged_with_members(int reduce, const ValuesArgs& values, i64 first_update, i64 column, u32 members,
                                 Value total) {
  while (members) {
    const int left = __popc(members);
    Input x[LOADS_AT_ONCE];
#pragma unroll
    for (int k = 0; k < LOADS_AT_ONCE; ++k, members &= members - 1)
      x[k] = k < left ? input_at(values, first_update + leader_of(members), column) : Input();
#pragma unroll
    for (int k = 0; k < LOADS_AT_ONCE; ++k)
      if (k < left) total = combined(reduce, total, as_value(x[k]));
  }
  return total;
}

DEVICE void apply_rows(const Table& table, const ValuesArgs& values, Notes notes, i64 count, i64 blocks,
                       int reduce) {
  for (i64 thread : grid_stride(blocks, Patch::threads_for(count, table.width))) {
    const Patch patch(thread, table.width);
    const RowGroup own(table, notes, count, patch);
    for (int step = 0; step < patch.steps; step += LOADS_AT_ONCE) {
      u32 members[LOADS_AT_ONCE];
      Input x[LOADS_AT_ONCE];
#pragma unroll
      for (int k = 0; k < LOADS_AT_ONCE; ++k) {
        const Patch::Cell cell = patch.cell(step + k);
        members[k] = __shfl_sync(ALL_LANES, own.members, cell.owner % 32);
        if (cell.owner >= 32) members[k] = 0;
        x[k] = members[k] ? input_at(values, patch.first_update + cell.owner, cell.column) : Input();
      }
#pragma unroll
      for (int k = 0; k < LOADS_AT_ONCE; ++k) {
        const Patch::Cell cell = patch.cell(step + k);
        const u32 row = __shfl_sync(ALL_LANES, own.row, cell.owner % 32), others = members[k] & members[k] - 1;
        if (!members[k]) continue;
        const Value total =
            merged_with_members(reduce, values, patch.first_update, cell.column, others, as_value(x[k]));
        combine_atomically(reduce, table.row(row) + cell.column, total);
      }
    }
  }
}

DEVICE void raise_rows(const Table& table, Notes notes, i64 count, i64 blocks, Value floor) {
  for (i64 thread : grid_stride(blocks, Patch::threads_for(count, table.width))) {
    const Patch patch(thread, table.width);
    const RowGroup own(table, notes, count, patch);
    for (int step = 0; step < patch.steps; ++step) {
      const Patch::Cell cell = patch.cell(step);
      const u32 row = __shfl_sync(ALL_LANES, own.members ? own.row : NOWHERE, cell.owner);
      if (row != NOWHERE) raise_to(table.row(row) + cell.column, floor);
    }
  }
}
