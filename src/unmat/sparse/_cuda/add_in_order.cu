// Sums an admitted batch of floats in the order given. Its places have been sorted stably, so each key's
// updates are one run, and the warp that has the run's first update owns the entry.
#include "_core/_cuda/rows.cuh"
#include "sparse/_cuda/batch.cuh"

struct OrderedArgs {
  TableArgs table;
  ValuesArgs values;
  i64 length;
  i64 blocks;
  i64 clamps;
  i64 floor;
  const u32* places;
  const i64* order;
};

// The additions wait for each other, but a thread's LOOK_AHEAD loads need not.
constexpr int STRETCH = 32 * LOOK_AHEAD;

// Adding it changes no number's bits, as +0 would change -0's.
DEVICE Value nothing() { return from_bits(SIGN); }

DEVICE u32 place_at(const OrderedArgs& args, i64 at) { return at < args.length ? args.places[at] : NOWHERE; }

DEVICE bool starts_run(const OrderedArgs& args, i64 at) {
  return at < args.length && (at == 0 || args.places[at - 1] != args.places[at]);
}

// A GPU's own NaN has other bits than a CPU's.
DEVICE Value finished(const OrderedArgs& args, Value total) {
  const Value raised = (args.clamps != 0) & (total < from_field(args.floor)) ? from_field(args.floor) : total;
  return total != total ? from_bits(QUIET_NAN) : raised;
}

// Returns where the run that includes `at` ends, by steps that double and then halve.
DEVICE i64 end_of_run(const OrderedArgs& args, i64 at) {
  const u32 place = args.places[at];
  i64 step = 1;
  for (; place_at(args, at + step) == place; step *= 2) at += step;
  while (step /= 2)
    if (place_at(args, at + step) == place) at += step;
  return at + 1;
}

// The whole warp fetches the rest of a run, and every lane sums it. While it sums one stretch, the next
// one's values and the one after's positions are on their way.
DEVICE Value summed_by_warp(const OrderedArgs& args, i64 first, int column, Value total) {
  const i64 end = end_of_run(args, first);
  i64 updates[LOOK_AHEAD];
  Input coming[LOOK_AHEAD];
  const auto update_at = [&](i64 at) { return args.order[min(at + lane(), end - 1)]; };
  const auto input_of = [&](i64 update) { return input_at(args.values, update, column); };
  Value* stretch = reinterpret_cast<Value*>(shared_memory()) + threadIdx.x / 32 * STRETCH;
#pragma unroll
  for (int k = 0; k < LOOK_AHEAD; ++k)
    coming[k] = input_of(update_at(first + 32 * k)), updates[k] = update_at(first + STRETCH + 32 * k);
  // Whole stretches pass through shared memory, since a shuffle takes longer than an addition.
  for (; first + STRETCH <= end; first += STRETCH) {
    __syncwarp();
#pragma unroll
    for (int k = 0; k < LOOK_AHEAD; ++k) {
      stretch[32 * k + lane()] = as_value(coming[k]);
      coming[k] = input_of(updates[k]), updates[k] = update_at(first + 2 * STRETCH + 32 * k);
    }
    __syncwarp();
#pragma unroll
    for (int k = 0; k < STRETCH / 4; ++k) {
      const Run<Value, 4> four = reinterpret_cast<Run<Value, 4>*>(stretch)[k];
      total = total + four.at[0] + four.at[1] + four.at[2] + four.at[3];
    }
  }
#pragma unroll
  for (int k = 0; k < LOOK_AHEAD; ++k, first += 32) {
    if (first >= end) break;
    const Value own = first + lane() < end ? as_value(coming[k]) : nothing();
#pragma unroll
    for (int from = 0; from < 32; ++from) total += __shfl_sync(ALL_LANES, own, from);
  }
  return total;
}

// A lane for each update, and the columns in turn. Without ROWS, the registers of that loop go to fetching ahead.
DEVICE void sum_narrow_entries(const OrderedArgs& args, const Table& table) {
  for (i64 at : grid_stride(args.blocks, args.length)) {
    const u32 place = place_at(args, at), beyond = place_at(args, at - lane() + 32);
    const bool owns = starts_run(args, at);
    const u32 owners = __ballot_sync(ALL_LANES, owns);
    if (!owners) continue;
    const i64 update = args.order[min(at, args.length - 1)];
    const u32 later_bounds = __ballot_sync(ALL_LANES, owns || at >= args.length) & ~1u << lane();
    const int end = !owns ? 0 : later_bounds ? __ffs(later_bounds) - 1 : 32, last = 31 - __clz(owners);
    Value* const entry = ROWS ? table.row(place) : table.value(place);
#pragma unroll 1
    for (int column = 0; column < (ROWS ? table.width : 1); ++column) {
      const Value x = value_at(args.values, update, column);
      Value total = owns ? entry[column] + x : 0;
      for (int from = lane() + 1; __ballot_sync(ALL_LANES, from < end); ++from) {
        const Value next = __shfl_sync(ALL_LANES, x, from % 32);
        if (from < end) total += next;
      }
      if (__shfl_sync(ALL_LANES, place, last) == beyond) {
        const Value whole = summed_by_warp(args, at - lane() + 32, column, __shfl_sync(ALL_LANES, total, last));
        if (lane() == last) total = whole;
      }
      if (owns) entry[column] = finished(args, total);
    }
  }
}

// Thirty-two consecutive sorted updates, a lane each.
struct Warpful {
  i64 update;
  u32 place;

  DEVICE Warpful() {}
  DEVICE Warpful(const OrderedArgs& args, i64 first)
      : update(args.order[min(first + lane(), args.length - 1)]), place(place_at(args, first + lane())) {}
};

// A lane's column of the batch's values.
struct Column {
  const char* start;
  i64 update_bytes;

  DEVICE Column(const ValuesArgs& args, i64 column)
      : start(reinterpret_cast<const char*>(args.values + column * args.column_stride)),
        update_bytes(args.value_stride * sizeof(Input)) {}

  // The whole warp calls this, for the update that lane `owner` has.
  DEVICE Input of_lane(int owner, i64 own_update) const {
    return *reinterpret_cast<const Input*>(start + __shfl_sync(ALL_LANES, own_update * update_bytes, owner));
  }
};

// Adds the rest of a run, from `first` on. The next updates' positions arrive with these ones' values.
DEVICE Value summed_down(const OrderedArgs& args, const Column& column, i64 first, u32 place, Value total) {
  constexpr int DEPTH = sizeof(Input) == 8 ? 1 : 2, SPAN = 32 * DEPTH;  // as many as fit in registers
  Warpful coming[DEPTH];
#pragma unroll
  for (int k = 0; k < DEPTH; ++k) coming[k] = Warpful(args, first + 32 * k);
  for (;; first += SPAN) {
    Input x[SPAN];
    i64 updates[DEPTH];
    int count = 0;
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      count += __popc(__ballot_sync(ALL_LANES, coming[k].place == place));
      updates[k] = coming[k].place == place ? coming[k].update : 0;  // Past the run, one cached line is read.
      coming[k] = Warpful(args, first + SPAN + 32 * k);
    }
#pragma unroll
    for (int k = 0; k < SPAN; ++k) x[k] = column.of_lane(k % 32, updates[k / 32]);
#pragma unroll
    for (int k = 0; k < SPAN; ++k) total += k < count ? as_value(x[k]) : nothing();
    if (count < SPAN) return total;
  }
}

// A warp sums the runs that start in its patch, with a lane for each column.
DEVICE void sum_wide_entries(const OrderedArgs& args, const Table& table) {
  for (i64 thread : grid_stride(args.blocks, Patch::threads_for(args.length, table.width))) {
    const Patch patch(thread, table.width);
    const i64 at = patch.first_update + lane(), column = patch.first_column + min(lane(), patch.steps - 1);
    const Warpful own(args, patch.first_update);
    const u32 starts = __ballot_sync(ALL_LANES, starts_run(args, at));
    if (!starts) continue;
    const u32 ends = __ballot_sync(ALL_LANES, own.place != place_at(args, at + 1)) & (starts | -starts);
    const Column values(args.values, column);
    const bool has_column = lane() < patch.steps;
    Value total = 0;
#pragma unroll 1
    for (int first = 0; first < 32; first += LOOK_AHEAD) {
      Input x[LOOK_AHEAD];
      Value stored[LOOK_AHEAD];
#pragma unroll
      for (int k = 0; k < LOOK_AHEAD; ++k) {
        const u32 place = __shfl_sync(ALL_LANES, own.place, first + k);
        x[k] = values.of_lane(first + k, own.update);
        stored[k] = has_column && starts >> first >> k & 1 ? table.row(place)[column] : 0;
      }
#pragma unroll
      for (int k = 0; k < LOOK_AHEAD; ++k) {
        const u32 place = __shfl_sync(ALL_LANES, own.place, first + k);
        total = (starts >> first >> k & 1 ? stored[k] : total) + as_value(x[k]);
        if (has_column && ends >> first >> k & 1) table.row(place)[column] = finished(args, total);
      }
    }
    const u32 last = __shfl_sync(ALL_LANES, own.place, 31);
    if (last == NOWHERE || ends >> 31) continue;
    total = summed_down(args, values, patch.first_update + 32, last, total);
    if (has_column) table.row(last)[column] = finished(args, total);
  }
}

// Aiming for more blocks, the compiler would save registers by making the loads wait in turn.
extern "C" __global__ __launch_bounds__(256, WIDE ? 2 : 3) void add_in_order(const __grid_constant__ OrderedArgs args) {
  if (args.places[0] == NOWHERE) return;  // The batch was rejected.
  const Table table(args.table);
  if (WIDE) sum_wide_entries(args, table);
  else sum_narrow_entries(args, table);
  u64 unused = 0;
  if (finishes_last(table.header, args.blocks, unused))
    count_up(table.header.nanoseconds, nanoseconds() - table.header.started);
}
