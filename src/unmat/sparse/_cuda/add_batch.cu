// Adds a batch in one cooperative launch: admit it, apply it, clamp what it touched, and do the accounts.
// ROWS is 1 for entries wider than one number.
#include "sparse/_cuda/rows.cuh"
#include "sparse/_cuda/scalars.cuh"

struct AddArgs {
  TableArgs table;
  IndicesArgs indices;
  ValuesArgs values;
  i64 blocks;
  i64 reduce;
  i64 clamps;
  i64 floor;
  Note* notes;  // Not needed for single numbers if no thread has more than one update.
  u32* places;  // If given, gets each update's slot or row, and add_in_order applies the batch.
  i64* verdict;  // A word that the host watches. Without it, a rejection is kept in the header for the next read.
};

DEVICE void list_places(const AddArgs& args, const Table& table, bool accepted) {
  for (i64 update : grid_stride(args.blocks, args.indices.length)) {
    if (update >= args.indices.length) break;
    const u32 slot = args.notes[update].slot();
    args.places[update] = !accepted ? NOWHERE : ROWS ? table.payload(slot) : slot;
  }
}

DEVICE void describe_bad_index(const IndicesArgs& indices, Header& header) {
  const i64 update = indices.length - *static_cast<volatile i64*>(&header.first_bad);
  int d = 0;
  while (d + 1 < indices.dimensions && u64(index_at(indices, d, update)) < u64(header.sizes[d])) ++d;
  header.bad_dimension = d;
  header.bad_index = index_at(indices, d, update);
}

// Runs in one thread, after every block has finished.
DEVICE void close_batch(const AddArgs& args, Header& header, Verdict verdict, u64 created) {
  if (verdict == ACCEPTED) {
    count_up(header.stored, created);
    count_up(header.new_keys, created);
    count_up(header.updates, args.indices.length);
    count_up(header.batches, 1);
    if (!args.places) count_up(header.nanoseconds, nanoseconds() - header.started);
  } else if (!args.verdict) {
    if (verdict == BAD_INDEX && header.bad_batches == 0) describe_bad_index(args.indices, header);
    ++(verdict == BAD_INDEX ? header.bad_batches : header.full_batches);
  }
  header.first_bad = header.barrier[0] = header.barrier[1] = header.claimed_rows = 0;
}

extern "C" __global__ __launch_bounds__(1024) void add_batch(const __grid_constant__ AddArgs args) {
  if (blockIdx.x == 0 && threadIdx.x == 0) args.table.header->started = nanoseconds();
  const Table table(args.table);
  const i64 count = args.indices.length, blocks = args.blocks;
  const int reduce = args.reduce;
  Team team(blocks, table.header.barrier);
  if (!ROWS) Cache::of_block().reset(reduce);
  const Notes in_block = {reinterpret_cast<Note*>(&Cache::of_block() + 1), i64(blockIdx.x) * blockDim.x};
  const Notes notes = ROWS || args.notes ? Notes{args.notes, 0} : in_block;

  Admission admission(table, args.indices, team, notes, reduce);
  const Verdict verdict = admission.decide(ROWS || reduce != SUM || args.clamps || args.places);
  // The host goes on from here, while the batch is applied.
  if (args.verdict && blockIdx.x == 0 && threadIdx.x == 0) *static_cast<volatile i64*>(args.verdict) = verdict;
  u32 created = admission.created_here;
  if (ROWS && verdict == ACCEPTED && admission.created) {
    start_rows(table, admission.stored, admission.created, blocks, reduce);
    team.sync();
  }

  if (args.places) {
    list_places(args, table, verdict == ACCEPTED);
  } else if (verdict == ACCEPTED) {
    if (ROWS) apply_rows(table, args.values, notes, count, blocks, reduce);
    else created += apply_scalars(table, args.values, notes, count, blocks, reduce);
    if (args.clamps) {
      team.sync();
      if (ROWS) raise_rows(table, notes, count, blocks, from_field(args.floor));
      else raise_scalars(table, notes, count, blocks, from_field(args.floor));
    }
  }

  u64 total = team.block.reduce<Tally>(created);
  if (finishes_last(table.header, blocks, total)) close_batch(args, table.header, verdict, total);
}
