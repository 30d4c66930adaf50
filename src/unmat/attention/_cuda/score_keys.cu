// Writes every real token's score.
#include "attention/_cuda/table.cuh"

struct ScoresArgs {
  IndexArgs index;
  const Query* query;
  i64 splits;  // blocks to a query head
  float* scores;
  i64 length;
  char* tables;  // room for each block's, if TABLE_SPILLS from shared memory
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void score_keys(const __grid_constant__ ScoresArgs args) {
  const u32 splits = args.splits, head = blockIdx.x / splits, row = head / GROUP;
  const Tokens tokens(args.index, row);
  const Table<1> table(TABLE_SPILLS ? args.tables + i64(blockIdx.x) * Table<1>::BYTES : shared_memory());
  table.build(args.index, row, args.query + i64(head) * DIMENSIONS_IN_ALL, 1);
  for (int at = blockIdx.x % splits * THREADS + threadIdx.x; at * RUN < tokens.count; at += splits * THREADS) {
    const Run run = runs_of(args.index, row)[at];
#pragma unroll
    for (int key = 0; key < RUN; ++key)
      if (at * RUN + key < tokens.count)
        args.scores[head * args.length + tokens.position(at * RUN + key)] = table.score(run, key).of[0];
  }
}
