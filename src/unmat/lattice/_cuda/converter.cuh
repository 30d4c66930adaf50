// A thread block turns some segments of some vectors into digits in three passes, with a barrier after each. They wait
// for each other's numbers in `stage`. One product is short enough for these passes to count, so each of the block's
// WARPS has a share of each.
#include "lattice/_cuda/digits.cuh"

struct Converter {
  const VectorsArgs& args;
  const Element* x;
  int count;
  float* stage;
  Summary* summaries;
  u32 first_segment = 0, segments = segments_of(args);
  const u32 runs = 4 * segments;  // of a vector
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);

  // A run of a vector. The warps take turns along all of them.
  struct Cursor { u32 vector, run; };

  DEVICE Cursor after(Cursor cursor, u32 more) const {
    for (cursor.run += more; cursor.run >= runs; cursor.run -= runs) ++cursor.vector;
    return cursor;
  }

  DEVICE u32 start_of(Cursor cursor) const { return SEGMENT * first_segment + RUN * cursor.run; }

  // The halves of a lane's block lie apart, so that a warp's 16-byte accesses are adjacent.
  DEVICE Run<float, 4>& staged(Cursor cursor, int half) const {
    return reinterpret_cast<Run<float, 4>*>(stage)[(cursor.vector * runs + cursor.run) * 64 + 32 * half + lane()];
  }

  DEVICE Eight<Element> read(Cursor cursor) const {
    const Row<Element> row = {const_cast<Element*>(x) + cursor.vector * args.x_stride, args.rotation.features};
    return cursor.vector < count ? read_block(row, start_of(cursor) + 8 * lane()) : Eight<Element>{};
  }

  DEVICE void mix_runs() const {
    Cursor cursor = after({0, 0}, warp), next = after(cursor, WARPS);
    Eight<Element> stored = read(cursor), coming = read(next);
#pragma unroll 1
    while (cursor.vector < count) {
      const u32 place = start_of(cursor) + 8 * lane();
      float block[8];
#pragma unroll
      for (int k = 0; k < 8; ++k) block[k] = stored[k];
      if (args.rotation.mixes) flip_signs(block, args.rotation, place), mix_run<HEADROOM>(block, args.rotation, place);
      staged(cursor, 0) = {block[0], block[1], block[2], block[3]};
      staged(cursor, 1) = {block[4], block[5], block[6], block[7]};
      cursor = next, stored = coming, next = after(next, WARPS), coming = read(next);
    }
    __syncthreads();
  }

  // In place of its run, a warp takes a quarter of each of the segment's runs.
  DEVICE void mix_segments() const {
#pragma unroll 1
    for (Cursor cursor = after({0, 0}, warp); cursor.vector < count; cursor = after(cursor, WARPS)) {
      auto* pairs = reinterpret_cast<Run<float, 2>*>(stage) + (cursor.vector * runs + (cursor.run & ~3)) * (RUN / 2);
      pairs += cursor.run % 4 * 32 + lane();
      Run<float, 2> at[4];
#pragma unroll
      for (int run = 0; run < 4; ++run) at[run] = pairs[run * RUN / 2];
      const int length = args.rotation.mixes ? segment_length(args.rotation, start_of(cursor)) : 0;
#pragma unroll
      for (int k = 0; k < 2; ++k) mix_across_runs(at[0].at[k], at[1].at[k], at[2].at[k], at[3].at[k], length);
      u32 largest = 0;
#pragma unroll
      for (int run = 0; run < 4; ++run) {
        pairs[run * RUN / 2] = at[run];
        for (float value : at[run].at) largest = max(largest, magnitude_bits(value));
      }
      summaries[cursor.vector].include(largest);
    }
    __syncthreads();
  }

  DEVICE void write(Digits digits, int first_column, u32 length) const {
#pragma unroll 1
    for (Cursor cursor = after({0, 0}, warp); cursor.vector < count; cursor = after(cursor, WARPS)) {
      if (start_of(cursor) >= length) continue;
      const Run<float, 4> halves[2] = {staged(cursor, 0), staged(cursor, 1)};
      float values[8];
#pragma unroll
      for (int k = 0; k < 8; ++k) values[k] = halves[k / 4].at[k % 4];
      DigitMaker maker(summaries[cursor.vector]);
      maker.write(values, digits, start_of(cursor) / 8 + lane(), first_column + DIGITS * cursor.vector);
      maker.add_offsets(summaries[cursor.vector]);
    }
    __syncthreads();
  }
};
