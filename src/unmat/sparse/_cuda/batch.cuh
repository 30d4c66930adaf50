// Reading a batch where it lies, in any strides, and sharing it out among warps.
#include "_core/_cuda/groups.cuh"
#include "sparse/_cuda/table.cuh"

struct IndicesArgs {
  const char* indices;
  i64 index_bytes;
  i64 dimensions;
  i64 dimension_stride;
  i64 index_stride;
  i64 length;
};

// The type of a batch's values, which may be a half where Value is float.
#ifdef INPUT
using Input = INPUT;
#else
using Input = Value;
#endif

struct ValuesArgs {
  const Input* values;
  i64 value_stride;
  i64 column_stride;
};

DEVICE i64 index_at(const IndicesArgs& args, int dimension, i64 update) {
  const i64 at = dimension * args.dimension_stride + update * args.index_stride;
  if (args.index_bytes == 8) return reinterpret_cast<const i64*>(args.indices)[at];
  return reinterpret_cast<const int*>(args.indices)[at];
}

// Returns 0 for an index outside the shape.
DEVICE i64 key_at(const IndicesArgs& args, const Header& header, i64 update) {
  u64 index[MAX_DIMENSIONS], key = 1;
#pragma unroll
  for (int d = 0; d < MAX_DIMENSIONS; ++d) index[d] = d < args.dimensions ? index_at(args, d, update) : 0;
  bool inside = true;
#pragma unroll
  for (int d = 0; d < MAX_DIMENSIONS; ++d) {
    if (d >= args.dimensions) break;
    inside &= index[d] < u64(header.sizes[d]);
    key += index[d] * header.strides[d];
  }
  return inside ? key : 0;
}

// Converting waits for the load, so loops that keep several in flight convert afterwards.
DEVICE Input input_at(const ValuesArgs& args, i64 update, i64 column = 0) {
  return args.values[update * args.value_stride + column * args.column_stride];
}

DEVICE Value as_value(Value x) { return x; }
DEVICE Value as_value(Half x) { return widened(x); }
DEVICE Value as_value(BFloat16 x) { return widened(x); }

DEVICE Value value_at(const ValuesArgs& args, i64 update, i64 column = 0) {
  return as_value(input_at(args, update, column));
}

// One thread's share of 0..count-1, for a range-based loop. An item goes to the same thread in every loop.
// A warp stays together, so the lanes of its last step may get `count` or more.
struct GridStride {
  i64 index, step, count;
  DEVICE GridStride begin() const { return *this; }
  DEVICE GridStride end() const { return *this; }
  DEVICE bool operator!=(const GridStride&) const { return index - lane() < count; }
  DEVICE void operator++() { index += step; }
  DEVICE i64 operator*() const { return index; }
};

DEVICE GridStride grid_stride(i64 blocks, i64 count) {
  return {i64(blockIdx.x) * blockDim.x + threadIdx.x, blocks * blockDim.x, count};
}

// A warp's piece of a batch of rows: 32 updates, a lane each, by up to 32 columns. The lanes go over
// the piece's cells in memory order, so narrow rows keep them all busy.
struct Patch {
  struct Cell { int owner; i64 column; };  // the lane of its update

  i64 first_update, first_column;
  int steps;
  u32 inverse;

  static DEVICE i64 threads_for(i64 updates, i64 width) { return (updates + 31) / 32 * ((width + 31) / 32) * 32; }

  DEVICE Patch(i64 thread, i64 width) {
    const i64 across = (width + 31) / 32, number = thread / 32;
    first_update = number / across * 32;
    first_column = number % across * 32;
    steps = min(width - first_column, 32LL);
    inverse = 65536 / steps + 1;  // divides exactly up to 2,048
  }

  DEVICE Cell cell(int step) const {
    const int item = 32 * step + lane(), owner = item * inverse >> 16;
    return {owner, first_column + item - owner * steps};
  }
};

// Counts this block as finished. True in one thread of the last block, where `amount` becomes all blocks' total.
DEVICE bool finishes_last(Header& header, i64 blocks, u64& amount) {
  __syncthreads();
  if (threadIdx.x > 0 || blocks == 1) return threadIdx.x == 0;
  const u64 before = atomicAdd(&header.finished, amount << 24 | 1);
  if ((before & 0xffffff) != blocks - 1) return false;
  amount += before >> 24;
  header.finished = 0;
  return true;
}

// Unlike +=, this does not wait for the old number.
DEVICE void count_up(i64& counter, u64 amount) { atomicAdd(reinterpret_cast<u64*>(&counter), amount); }
