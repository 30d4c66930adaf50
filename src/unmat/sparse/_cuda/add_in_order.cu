// Sums an admitted batch of floats in the order given. Its places have been sorted stably, so each key's
// updates are one run, and the run's first thread owns the entry.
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
  if (total != total) return from_bits(QUIET_NAN);
  return args.clamps && total < from_field(args.floor) ? from_field(args.floor) : total;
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
DEVICE Value summed_by_warp(const OrderedArgs& args, i64 first, Value total) {
  const i64 end = end_of_run(args, first);
  i64 updates[LOOK_AHEAD];
  Input coming[LOOK_AHEAD];
  const auto update_at = [&](i64 at) { return args.order[min(at + lane(), end - 1)]; };
  Value* stretch = reinterpret_cast<Value*>(shared_memory()) + threadIdx.x / 32 * STRETCH;
#pragma unroll
  for (int k = 0; k < LOOK_AHEAD; ++k)
    coming[k] = input_at(args.values, update_at(first + 32 * k)), updates[k] = update_at(first + STRETCH + 32 * k);
  // Whole stretches pass through shared memory, since a shuffle takes longer than an addition.
  for (; first + STRETCH <= end; first += STRETCH) {
    __syncwarp();
#pragma unroll
    for (int k = 0; k < LOOK_AHEAD; ++k) {
      stretch[32 * k + lane()] = as_value(coming[k]);
      coming[k] = input_at(args.values, updates[k]), updates[k] = update_at(first + 2 * STRETCH + 32 * k);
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

DEVICE void sum_scalars(const OrderedArgs& args, const Table& table) {
  for (i64 at : grid_stride(args.blocks, args.length)) {
    const u32 place = place_at(args, at), beyond = place_at(args, at - lane() + 32);
    const bool owns = starts_run(args, at);
    const u32 owners = __ballot_sync(ALL_LANES, owns);
    if (!owners) continue;
    const Value x = at < args.length ? value_at(args.values, args.order[at]) : 0;
    Value total = owns ? *table.value(place) + x : 0;
    const u32 later_bounds = __ballot_sync(ALL_LANES, owns || at >= args.length) & ~1u << lane();
    const int end = !owns ? 0 : later_bounds ? __ffs(later_bounds) - 1 : 32;
    for (int from = lane() + 1; __ballot_sync(ALL_LANES, from < end); ++from) {
      const Value next = __shfl_sync(ALL_LANES, x, from % 32);
      if (from < end) total += next;
    }
    const int last = 31 - __clz(owners);
    if (__shfl_sync(ALL_LANES, place, last) == beyond) {
      const Value whole = summed_by_warp(args, at - lane() + 32, __shfl_sync(ALL_LANES, total, last));
      if (lane() == last) total = whole;
    }
    if (owns) *table.value(place) = finished(args, total);
  }
}

// A thread for each column of each update.
DEVICE void sum_rows(const OrderedArgs& args, const Table& table) {
  for (i64 cell : grid_stride(args.blocks, args.length * table.width)) {
    const i64 first = cell / table.width, column = cell % table.width;
    if (!starts_run(args, first)) continue;
    const u32 row = args.places[first];
    Value total = table.row(row)[column] + value_at(args.values, args.order[first], column);
    for (i64 at = first + 1; place_at(args, at) == row; at += LOOK_AHEAD) {
      Input x[LOOK_AHEAD];
      int length = 0;
#pragma unroll
      for (int k = 0; k < LOOK_AHEAD; ++k) length += place_at(args, at + k) == row;
#pragma unroll
      for (int k = 0; k < LOOK_AHEAD; ++k) x[k] = input_at(args.values, args.order[at + min(k, length - 1)], column);
#pragma unroll
      for (int k = 0; k < LOOK_AHEAD; ++k) total += k < length ? as_value(x[k]) : nothing();
    }
    table.row(row)[column] = finished(args, total);
  }
}

// Aiming for more blocks, the compiler would save registers by making the loads wait in turn.
extern "C" __global__ __launch_bounds__(256, 3) void add_in_order(const __grid_constant__ OrderedArgs args) {
  if (args.places[0] == NOWHERE) return;  // The batch was rejected.
  const Table table(args.table);
  if (ROWS) sum_rows(args, table);
  else sum_scalars(args, table);
  u64 unused = 0;
  if (finishes_last(table.header, args.blocks, unused))
    count_up(table.header.nanoseconds, nanoseconds() - table.header.started);
}
